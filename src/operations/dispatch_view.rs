//! The representation of a dispatch in responses.

use crate::{
    compile::Rule,
    model::{CardId, Decision, Dispatch, DispatchId, EventId, Hold, Name, RunId, Timestamp},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Dispatch")]
pub struct DispatchView {
    /// Null for a filter mismatch, which is recomputed instead of stored.
    pub id: Option<DispatchId>,
    #[serde(rename = "event")]
    pub event_id: EventId,
    /// The name of the trigger or schedule. Null for a manual start.
    pub trigger: Option<Name>,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(rename = "run")]
    pub run_id: Option<RunId>,
    pub key: Option<String>,
    #[serde(rename = "card")]
    pub card_id: Option<CardId>,
    #[serde(rename = "created")]
    pub created_at: Timestamp,
    #[serde(rename = "updated")]
    pub updated_at: Timestamp,
    /// The holds that have ended, oldest first.
    pub history: Vec<Hold>,
}

impl From<Dispatch> for DispatchView {
    fn from(dispatch: Dispatch) -> Self {
        Self {
            id: dispatch.id,
            event_id: dispatch.event_id,
            trigger: dispatch.trigger,
            decision: dispatch.decision,
            run_id: dispatch.run_id,
            key: dispatch.key,
            card_id: dispatch.card_id,
            created_at: dispatch.created_at,
            updated_at: dispatch.updated_at,
            history: dispatch.history,
        }
    }
}

impl DispatchView {
    pub(crate) fn from_rows(dispatches: Vec<Dispatch>) -> Vec<Self> {
        dispatches.into_iter().map(Self::from).collect()
    }

    /// The display name of the trigger or schedule.
    pub fn rule_name(&self) -> &str {
        self.trigger.as_deref().unwrap_or(Dispatch::MANUAL_RULE_NAME)
    }

    pub fn format_summary(&self) -> String {
        format!("{}: {}", self.rule_name(), self.decision)
    }

    /// Whether this is the filter mismatch of a trigger that is not subscribed to the event's type.
    ///
    /// The JSON form has no field for the kind of mismatch, so an API client can only test the prefix of `detail`.
    /// Code that has a transaction calls `list_subscribed_dispatches` instead.
    pub fn is_event_type_mismatch(&self) -> bool {
        self.id.is_none() && self.decision.detail.starts_with(Rule::TYPE_MISMATCH_PREFIX)
    }
}
