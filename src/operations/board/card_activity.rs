//! The activity of a card: rows of `card_activity` merged with dispatch records, and paginated.

use crate::{
    engine::transaction::ReadTx,
    model::{ActivityEntry, ActivityKind, CardId, Dispatch, Error, Result, Timestamp},
    store::{PageRange, card_activity, dispatches},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A page ends after `MAX_ROW_COUNT` activity and dispatch rows, or once its text reaches `MAX_TEXT_BYTES`.
const MAX_ROW_COUNT: u32 = 200;
const MAX_TEXT_BYTES: usize = 128 << 10;

/// An entry of a card's activity.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Note")]
pub struct ActivityEntryView {
    #[serde(rename = "card")]
    pub card_id: Option<CardId>,
    #[serde(rename = "time")]
    pub created_at: Timestamp,
    pub kind: ActivityKind,
    /// The user, run or trigger that caused the entry.
    #[serde(rename = "by")]
    pub actor: String,
    pub text: String,
}

impl From<ActivityEntry> for ActivityEntryView {
    fn from(entry: ActivityEntry) -> Self {
        Self {
            card_id: entry.card_id,
            created_at: entry.created_at,
            kind: entry.kind,
            actor: entry.actor,
            text: entry.text,
        }
    }
}

/// Converts `dispatch` to entries, newest first: one for its current decision, then one for each hold that has ended.
pub(super) fn build_dispatch_entries(dispatch: &Dispatch) -> Vec<ActivityEntryView> {
    let build_entry = |created_at, text| ActivityEntryView {
        card_id: dispatch.card_id,
        created_at,
        kind: ActivityKind::Start,
        actor: dispatch.rule_name().into(),
        text,
    };

    let mut entries = vec![build_entry(dispatch.updated_at, dispatch.decision.to_string())];
    for hold in dispatch.history.iter().rev() {
        entries.push(build_entry(hold.from, format!("waiting ({}): {}", hold.reason, hold.detail)));
    }
    entries
}

/// The exclusive upper bounds of the row ids in a page.
struct ActivityCursor {
    entry_id: i64,
    dispatch_id: i64,
}

fn parse_cursor(text: &str) -> Option<ActivityCursor> {
    let (entry_id, dispatch_id) = text.split_once('.')?;
    Some(ActivityCursor { entry_id: entry_id.parse().ok()?, dispatch_id: dispatch_id.parse().ok()? })
}

/// Returns the entries of one page, oldest first, and the cursor of the next older page.
pub(super) fn read_page(
    tx: &ReadTx<'_>,
    card_id: CardId,
    cursor: Option<&str>,
) -> Result<(Vec<ActivityEntryView>, Option<String>)> {
    let mut cursor = match cursor {
        None => ActivityCursor { entry_id: i64::MAX, dispatch_id: i64::MAX },
        Some(text) => parse_cursor(text).ok_or_else(|| {
            Error::invalid("the cursor is not valid").with_hint("pass the `next` of the previous response")
        })?,
    };
    let query = dispatches::DispatchQuery { card_id: Some(card_id), ..Default::default() };
    let range = PageRange { before_id: cursor.dispatch_id, ..PageRange::newest_first(MAX_ROW_COUNT + 1) };
    let mut dispatch_rows = dispatches::list_page(tx, &query, range)?.into_iter().peekable();
    let mut activity_rows =
        card_activity::list_page_by_card(tx, card_id, cursor.entry_id, MAX_ROW_COUNT + 1)?.into_iter().peekable();

    let mut entries = Vec::new();
    for _ in 0..MAX_ROW_COUNT {
        let next_entry_time = activity_rows.peek().map(|(_, entry)| entry.created_at);
        // A card move and its dispatch have equal timestamps, and the dispatch is the newer of the two.
        if let Some(dispatch) = dispatch_rows.next_if(|dispatch| Some(dispatch.created_at) >= next_entry_time) {
            cursor.dispatch_id = dispatch.id.unwrap_or_default().0;
            entries.extend(build_dispatch_entries(&dispatch));
        } else if let Some((entry_id, entry)) = activity_rows.next() {
            cursor.entry_id = entry_id;
            entries.push(entry.into());
        }
        if entries.iter().map(|entry| entry.text.len()).sum::<usize>() >= MAX_TEXT_BYTES {
            break;
        }
    }
    entries.reverse();
    entries.sort_by_key(|entry| entry.created_at);

    let has_older_rows = dispatch_rows.peek().is_some() || activity_rows.peek().is_some();
    let next_cursor = has_older_rows.then(|| format!("{}.{}", cursor.entry_id, cursor.dispatch_id));
    Ok((entries, next_cursor))
}
