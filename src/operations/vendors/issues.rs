//! Writing to a tracker.

use super::outbox::{self, validate_required_text};
use crate::{
    engine::{
        board::cards::{MAX_TEXT_LENGTH, validate_length},
        transaction::ReadTx,
    },
    model::{Caller, Error, Event, IssueChange, IssueRef, Name, NewIssue, OutboxMessageView, OutboxPayload, Result},
    operations::operation::{Operation, RequestContext},
    outbound::sources,
    providers::tracker,
};
use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The maximum length of a title, a status or a person's name.
const MAX_LINE_LENGTH: usize = 1000;

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Via")]
pub struct TrackerOptions {
    /// The tracker source. Default: the source that started the run, or the only one.
    #[arg(long)]
    pub source: Option<Name>,
    /// An idempotency key: repeating the command with the same id writes only once.
    #[arg(long)]
    pub id: Option<String>,
}

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Target")]
pub struct IssueTarget {
    /// The issue, such as OWNER/REPO#5 or OPS-5. Default: the issue that started the run.
    #[arg(long)]
    pub issue: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub options: TrackerOptions,
}

/// Comment on an issue or a pull request.
#[derive(Args, Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommentOnIssue {
    pub text: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub target: IssueTarget,
}

impl Operation for CommentOnIssue {
    type Response = OutboxMessageView;

    async fn run(self, context: &RequestContext) -> Result<OutboxMessageView> {
        self.target
            .send_change(context, IssueChange::Comment(validate_required_text("comment", self.text, MAX_TEXT_LENGTH)?))
            .await
    }
}

/// Change the status of an issue.
#[derive(Args, Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MoveIssue {
    /// On GitHub and GitLab: open, closed, or a label to add.
    pub status: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub target: IssueTarget,
}

impl Operation for MoveIssue {
    type Response = OutboxMessageView;

    async fn run(self, context: &RequestContext) -> Result<OutboxMessageView> {
        self.target
            .send_change(context, IssueChange::Move(validate_required_text("status", self.status, MAX_LINE_LENGTH)?))
            .await
    }
}

/// Assign an issue.
#[derive(Args, Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AssignIssue {
    /// The assignee's login, id or email address at the tracker.
    pub person: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub target: IssueTarget,
}

impl Operation for AssignIssue {
    type Response = OutboxMessageView;

    async fn run(self, context: &RequestContext) -> Result<OutboxMessageView> {
        self.target
            .send_change(context, IssueChange::Assign(validate_required_text("person", self.person, MAX_LINE_LENGTH)?))
            .await
    }
}

/// Create an issue.
#[derive(Args, Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CreateIssue {
    pub title: String,
    /// The issue's text.
    #[arg(long)]
    pub description: Option<String>,
    /// The repository, project or team. Default: that of the issue that started the run.
    #[arg(long)]
    pub project: Option<String>,
    /// Jira and Azure Boards: the issue's type. Default: Task.
    #[arg(long = "type", value_name = "TYPE")]
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub options: TrackerOptions,
}

impl Operation for CreateIssue {
    type Response = OutboxMessageView;

    async fn run(self, context: &RequestContext) -> Result<OutboxMessageView> {
        let title = validate_required_text("title", self.title, MAX_LINE_LENGTH)?;
        let description = self.description.unwrap_or_default();
        validate_length("description", &description, MAX_TEXT_LENGTH)?;
        let (source, origin_issue) = context.read(|tx| self.options.resolve_source_and_issue(tx, &context.caller))?;
        let project = self.project.or(origin_issue.and_then(|issue| issue.project));
        let project = project.ok_or_else(|| Error::invalid("no project is named").with_hint("pass --project"))?;
        let project_ref =
            IssueRef { project: Some(validate_path_component("project", project)?), ..IssueRef::default() };
        let new_issue = NewIssue { title, description, kind: self.kind.unwrap_or_else(|| "Task".into()) };
        outbox::enqueue_and_send(
            context,
            source,
            OutboxPayload::Write(project_ref, IssueChange::Create(new_issue)),
            self.options.id,
        )
        .await
    }
}

/// `text` becomes part of a URL path, where `..` would send the source's token to another endpoint.
fn validate_path_component(field_name: &str, text: String) -> Result<String> {
    let is_invalid = |part: &str| matches!(part.trim(), "" | "." | "..") || part.contains(char::is_control);
    if text.split(['/', '#', '!']).any(is_invalid) {
        return Err(Error::invalid(format!("{text:?} does not name one {field_name}"))
            .with_hint("write it as the tracker does, such as OWNER/REPO#5 or OPS-5"));
    }
    validate_required_text(field_name, text, MAX_LINE_LENGTH)
}

impl TrackerOptions {
    /// The source, and the run's own issue if it is there.
    fn resolve_source_and_issue(&self, tx: &ReadTx<'_>, caller: &Caller) -> Result<(Name, Option<IssueRef>)> {
        let is_matching_event =
            |event: &Event| event.metadata.issue.is_some() && (self.source.is_none() || event.source == self.source);
        let origin_event =
            caller.run_id.map(|run| sources::find_origin_event(tx, run, is_matching_event)).transpose()?.flatten();
        let (origin_source, issue) = origin_event.map_or((None, None), |event| (event.source, event.metadata.issue));
        let source_name = self.source.as_ref().or(origin_source.as_ref());
        let (source, _) =
            sources::select_source(tx, source_name, "with issues", |source| tracker::is_writable(source.kind))?;
        Ok((source, issue))
    }
}

impl IssueTarget {
    async fn send_change(self, context: &RequestContext, change: IssueChange) -> Result<OutboxMessageView> {
        let (source, origin_issue) = context.read(|tx| self.options.resolve_source_and_issue(tx, &context.caller))?;
        let issue = match (self.issue, origin_issue) {
            (Some(id), _) => IssueRef { id: validate_path_component("issue", id)?, ..IssueRef::default() },
            (None, Some(origin_issue)) => origin_issue,
            (None, None) => {
                return Err(Error::invalid("no issue is named")
                    .with_hint("pass --issue; only a run that a tracker started has one of its own"));
            }
        };
        outbox::enqueue_and_send(context, source, OutboxPayload::Write(issue, change), self.options.id).await
    }
}
