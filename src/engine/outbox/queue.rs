//! Adding messages to the outbox, in order for each ordering key.

use crate::{
    engine::transaction::{ReadTx, WriteTx},
    model::{Error, OutboxMessage, OutboxState, Result},
    store::outbox,
};

/// Inserts `message`. If a message with the same source and key exists, returns that one, requeued if it had failed.
pub fn enqueue_message(tx: &mut WriteTx<'_>, mut message: OutboxMessage) -> Result<OutboxMessage> {
    if let Some(key) = &message.key
        && let Some(existing) = outbox::find_by_key(tx, &message.source, key)?
    {
        if existing.payload != message.payload {
            return Err(Error::refused(format!("the id {key:?} was already used for a different request"))
                .with_hint("use a unique id for each request"));
        }
        return Ok(if existing.state == OutboxState::Failed { requeue_message(tx, existing)? } else { existing });
    }
    defer_message_if_blocked(tx, &mut message)?;
    message.id = outbox::insert(tx.db, &message)?;
    Ok(message)
}

fn defer_message_if_blocked(tx: &ReadTx<'_>, message: &mut OutboxMessage) -> Result<()> {
    if let Some(ordering_key) = &message.ordering_key
        && outbox::find_first_by_ordering_key(tx, ordering_key)?.is_some()
    {
        message.due_at = None;
    }
    Ok(())
}

pub(crate) fn requeue_message(tx: &mut WriteTx<'_>, message: OutboxMessage) -> Result<OutboxMessage> {
    let mut message = OutboxMessage {
        state: OutboxState::Queued,
        due_at: Some(tx.now),
        version: message.version + 1,
        queued_at: tx.now,
        failure_count: 0,
        error: None,
        ..message
    };
    defer_message_if_blocked(tx, &mut message)?;
    outbox::update(tx.db, &message)?;
    Ok(message)
}
