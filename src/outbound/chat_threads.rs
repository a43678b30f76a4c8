//! Fetching the messages of a chat thread.

use super::credentials::Credentials;
use crate::{
    model::{ChatThread, Name, Result, ThreadMessage},
    providers::chat::ChatClient,
    services::Services,
};

pub(crate) async fn fetch_thread_messages(
    services: &Services,
    source_name: &Name,
    thread: &ChatThread,
) -> Result<Vec<ThreadMessage>> {
    let credentials = Credentials::load(services, source_name)?;
    let client = ChatClient::from_source(&credentials.source)?;
    Ok(client.fetch_thread_messages(&credentials.to_account(services), thread).await?)
}
