//! `flowtrig secret`.

use crate::{context::CliContext, output::format_time};
use flowtrig::{
    engine::secrets,
    model::Result,
    operations::{
        accounts::secrets::{ListSecrets, RemoveSecret, SecretView, SetSecret},
        local_files,
    },
};
use std::io::IsTerminal;

#[derive(clap::Subcommand)]
pub enum SecretCommand {
    Set(SetSecret),
    List(ListSecrets),
    Remove(RemoveSecret),
}

fn format_secret_scope(secret: &SecretView) -> &'static str {
    if secret.shared { "everybody" } else { "you" }
}

pub async fn execute_secret(cli: &CliContext, command: SecretCommand) -> Result<()> {
    match command {
        SecretCommand::Set(request) => {
            let value = if std::io::stdin().is_terminal() {
                rpassword::prompt_password(format!("{}: ", request.name))?
            } else {
                local_files::read_text("-".as_ref())?
            };
            if secrets::normalize_value(&request.name, &value)?.ends_with(char::is_whitespace) {
                cli.print_notice("The value ends in white space, and is stored so. Only one final newline is dropped.");
            }
            cli.call_and_print(SetSecret { value, ..request }, |secret| {
                vec![format!("stored {} for {}", secret.name, format_secret_scope(secret))]
            })
            .await
        }
        SecretCommand::List(request) => {
            cli.fetch_and_print_list(request, ["NAME", "FOR", "UPDATED"], |secret| {
                [secret.name.to_string(), format_secret_scope(secret).into(), format_time(secret.updated)]
            })
            .await
        }
        SecretCommand::Remove(request) => {
            cli.call_and_print(request, |secret| vec![format!("removed {}", secret.name)]).await
        }
    }
}
