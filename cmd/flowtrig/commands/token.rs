//! `flowtrig token`.

use crate::{
    context::CliContext,
    output::{format_optional, format_time},
};
use flowtrig::{
    model::Result,
    operations::accounts::tokens::{CreateToken, ListTokens, RevokeToken, TokenView},
};

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    Create(CreateToken),
    List(ListTokens),
    Revoke(RevokeToken),
}

pub async fn execute_token(cli: &CliContext, command: TokenCommand) -> Result<()> {
    match command {
        TokenCommand::Create(request) => {
            let response = cli.call(request).await?;
            let expiry = response.details.run_id.map_or_else(
                || format!("at {}", format_time(response.details.expires_at)),
                |run| format!("with {run}"),
            );
            cli.print_notice(&format!(
                "The token acts as {}, expires {expiry}, and is shown only this once.",
                response.details.user_name
            ));
            cli.print_response(&response, |token| vec![token.token.clone()])
        }
        TokenCommand::List(request) => {
            let format_row = |token: &TokenView| {
                [
                    token.name.to_string(),
                    token.user_name.to_string(),
                    token.scope.to_string(),
                    format_optional(&token.run_id),
                    format_time(token.expires_at),
                ]
            };
            cli.fetch_and_print_list(request, ["NAME", "USER", "SCOPE", "RUN", "EXPIRES"], format_row).await
        }
        TokenCommand::Revoke(request) => {
            cli.call_and_print(request, |token| vec![format!("revoked {}", token.name)]).await
        }
    }
}
