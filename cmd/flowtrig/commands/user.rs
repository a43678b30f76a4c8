//! `flowtrig user`.

use crate::{
    context::CliContext,
    output::{format_section, format_time},
};
use flowtrig::{
    model::{Result, text},
    operations::{
        accounts::users::{AddUser, ListUsers, RemoveUser, UpdateUser, UserView},
        vendors::chat::{ChatIdentityView, LinkUser},
    },
};

#[derive(clap::Subcommand)]
pub enum UserCommand {
    Add(AddUser),
    List(ListUsers),
    Update(UpdateUser),
    Link(LinkUser),
    Remove(RemoveUser),
}

pub async fn execute_user(cli: &CliContext, command: UserCommand) -> Result<()> {
    let format_user = |user: &UserView| vec![format!("{} has the role {}", user.name, user.role)];
    match command {
        UserCommand::Add(request) => cli.call_and_print(request, format_user).await,
        UserCommand::List(request) => {
            cli.fetch_and_print_list(request, ["NAME", "ROLE", "ADDED"], |user| {
                [user.name.to_string(), user.role.to_string(), format_time(user.created_at)]
            })
            .await
        }
        UserCommand::Update(request) => cli.call_and_print(request, format_user).await,
        UserCommand::Link(request) => {
            let name = request.name.clone();
            let format_link = |link: &ChatIdentityView| format!("{} in {}", link.person, link.source);
            let format_links = |links: &[ChatIdentityView]| {
                if links.is_empty() {
                    format!("{name} has no links")
                } else {
                    format!("{name} is {}", text::format_list(links.iter().map(format_link)))
                }
            };
            cli.call_and_print(request, |links| vec![format_links(links)]).await
        }
        UserCommand::Remove(request) => {
            cli.call_and_print(request, |response| {
                let rule_section = match &response.to {
                    Some(new_owner) => format_section(
                        &format!("Handed to {new_owner}, with {}", text::format_count(response.cards, "card")),
                        &response.starters,
                    ),
                    None => {
                        format_section("These start nothing until an admin gives them an --owner", &response.starters)
                    }
                };
                [vec![format!("removed {}", response.name)], rule_section].concat()
            })
            .await
        }
    }
}
