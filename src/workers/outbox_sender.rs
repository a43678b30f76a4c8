//! Sends a source's due outbox messages. `source_tasks` runs its loop.

use crate::{
    engine::outbox::delivery,
    model::{ErrorKind, Name, OutboxMessage, OutboxState, Result, SendResult},
    outbound::{
        credentials::Credentials,
        outbox::{record_send_result, send_message},
    },
    services::{Services, clock},
    store::outbox,
};

/// Makes one attempt to send the source's first due message, and returns whether there was one.
pub(super) async fn run_once(services: &Services, source_name: &Name) -> Result<bool> {
    if services.in_flight_sends.is_closed() {
        return Ok(false);
    }
    let Some(message_id) = services.read(|tx| outbox::find_first_due_id(tx, source_name, tx.now))? else {
        return Ok(false);
    };
    match send_if_due(services, source_name, message_id).await {
        // An internal error would recur on every attempt, and block the source's later messages.
        Err(error) if error.kind == ErrorKind::Internal => {
            services.write(move |tx| delivery::fail_message_permanently(tx, message_id, &error)).await?
        }
        result => result?,
    }
    Ok(true)
}

async fn send_if_due(services: &Services, source_name: &Name, message_id: i64) -> Result<()> {
    let message = services.read(|tx| outbox::get(tx, message_id))?;
    // A command may have claimed the message since `message_id` was read.
    if message.due_at.is_none_or(|due_at| due_at > clock::now()) {
        return Ok(());
    }
    // The process that claimed the message did not record a result before the claim expired.
    if message.state == OutboxState::Sending {
        return record_send_result(services, message, delivery::build_interrupted_result()).await;
    }

    let send_result = match Credentials::load(services, source_name) {
        Ok(credentials) => {
            return send_message(services, &credentials, OutboxMessage { is_daemon_attempt: true, ..message }).await;
        }
        Err(error) if error.kind == ErrorKind::NotFound => SendResult::PermanentFailure(error.format_cause()),
        Err(error) => SendResult::RetryableFailure { error: error.to_string(), retry_at: None },
    };
    record_send_result(services, message, send_result).await
}
