//! The webhook payloads that each tracker sends for a change to an issue.

use serde_json::{Value, json};

pub const TRACKER_VENDORS: [&str; 6] = ["github", "gitlab", "jira", "linear", "youtrack", "azure"];

#[derive(Clone, Debug, PartialEq)]
pub enum IssueAction {
    Create(String),
    Move(String),
    Assign(String),
    Comment(String),
}

#[derive(Clone, Debug)]
pub struct TrackerChange {
    pub issue_number: u64,
    pub actor: String,
    pub action: IssueAction,
    /// Increases with each change. Also serves as the comment id, the revision and the timestamp offset in seconds.
    pub sequence_number: u64,
    /// The id that the client assigned to the new object. Only Linear supports this.
    pub client_assigned_id: Option<String>,
}

/// Formats a mention of `login` in the markup of `vendor`.
pub fn format_mention(vendor: &str, login: &str) -> String {
    match vendor {
        "jira" => format!("[~accountid:{login}]"),
        "azure" => format!(r##"<a href="#" data-vss-mention="version:2.0,{}">@{login}</a>"##, login.to_uppercase()),
        _ => format!("@{login}"),
    }
}

pub fn format_linear_id(issue_number: u64) -> String {
    format!("00000000-0000-4000-8000-{issue_number:012}")
}

impl TrackerChange {
    pub fn new(issue_number: u64, actor: &str, action: IssueAction, sequence_number: u64) -> Self {
        Self { issue_number, actor: actor.into(), action, sequence_number, client_assigned_id: None }
    }

    pub fn timestamp_millis(&self) -> u64 {
        (1_800_000_000 + self.sequence_number) * 1000
    }

    fn format_timestamp(&self) -> String {
        flowtrig::model::Timestamp(self.timestamp_millis() as i64).to_string()
    }

    fn title(&self) -> &str {
        if let IssueAction::Create(title) = &self.action { title } else { "Login fails" }
    }

    /// Returns the event name and the payload. The name is empty unless `vendor` sends it in a header.
    pub fn build_webhook(&self, vendor: &str) -> (&'static str, Value) {
        match vendor {
            "github" => (
                if matches!(self.action, IssueAction::Comment(_)) { "issue_comment" } else { "issues" },
                self.build_github_payload(),
            ),
            "gitlab" => ("", self.build_gitlab_payload()),
            "jira" => ("", self.build_jira_payload()),
            "linear" => ("", self.build_linear_payload()),
            "youtrack" => ("", self.build_youtrack_payload()),
            _ => ("", self.build_azure_payload()),
        }
    }

    fn build_github_payload(&self) -> Value {
        let build_user = |login: &str| json!({"id": login.len(), "login": login});
        let issue = json!({
            "id": 900 + self.issue_number, "node_id": format!("I_{}", self.issue_number), "number": self.issue_number, "title": self.title(),
            "state": "open", "updated_at": self.format_timestamp(), "user": build_user(&self.actor), "author_association": "NONE",
            "html_url": format!("https://github.example/acme/app/issues/{}", self.issue_number),
        });
        let common_fields = json!({"issue": issue, "sender": build_user(&self.actor), "repository": {"full_name": "acme/app", "private": true}});
        merge_objects(
            common_fields,
            match &self.action {
                IssueAction::Create(_) => json!({"action": "opened"}),
                IssueAction::Move(label) => json!({"action": "labeled", "label": {"name": label}}),
                IssueAction::Assign(login) => json!({"action": "assigned", "assignee": build_user(login)}),
                IssueAction::Comment(text) => {
                    json!({"action": "created", "comment": {"id": self.sequence_number, "body": text, "author_association": "NONE"}})
                }
            },
        )
    }

    fn build_gitlab_payload(&self) -> Value {
        let build_user = |login: &str| json!({"id": login.len(), "username": login});
        let build_issue = |action| json!({"id": 900 + self.issue_number, "iid": self.issue_number, "title": self.title(), "action": action, "updated_at": self.format_timestamp()});
        let project = json!({"id": 1, "path_with_namespace": "acme/app", "web_url": "https://gitlab.example/acme/app", "visibility_level": 0});
        let build_update = |changes| json!({"object_attributes": build_issue("update"), "changes": changes});
        merge_objects(
            json!({"object_kind": "issue", "user": build_user(&self.actor), "project": project}),
            match &self.action {
                IssueAction::Create(_) => json!({"object_attributes": build_issue("open")}),
                IssueAction::Move(label) => {
                    build_update(json!({"labels": {"previous": [], "current": [{"title": label}]}}))
                }
                IssueAction::Assign(login) => {
                    build_update(json!({"assignees": {"previous": [], "current": [build_user(login)]}}))
                }
                IssueAction::Comment(text) => json!({
                    "object_kind": "note", "issue": build_issue(""),
                    "object_attributes": {"id": self.sequence_number, "note": text, "noteable_type": "Issue", "system": false},
                }),
            },
        )
    }

    fn build_jira_payload(&self) -> Value {
        let user = json!({"accountId": self.actor});
        let id = (900 + self.issue_number).to_string();
        let issue = json!({
            "self": format!("https://jira.example/rest/api/2/issue/{id}"), "id": id, "key": format!("APP-{}", self.issue_number),
            "fields": {"summary": self.title(), "project": {"key": "APP"}},
        });
        let build_update = |item| json!({"webhookEvent": "jira:issue_updated", "user": user, "changelog": {"id": self.sequence_number, "items": [item]}});
        merge_objects(
            json!({"timestamp": self.timestamp_millis(), "issue": issue}),
            match &self.action {
                IssueAction::Create(_) => json!({"webhookEvent": "jira:issue_created", "user": user}),
                IssueAction::Move(status) => {
                    build_update(json!({"field": "status", "fromString": "To Do", "toString": status}))
                }
                IssueAction::Assign(login) => build_update(json!({"field": "assignee", "to": login})),
                IssueAction::Comment(text) => {
                    json!({"webhookEvent": "comment_created", "comment": {"id": self.sequence_number.to_string(), "author": user, "body": text}})
                }
            },
        )
    }

    fn build_linear_payload(&self) -> Value {
        let build_user = |login: &str| json!({"id": format!("id-{login}"), "url": format!("https://linear.app/acme/profiles/{login}")});
        let resolve_id = |fallback| self.client_assigned_id.clone().unwrap_or(fallback);
        let issue = json!({"id": format_linear_id(self.issue_number), "title": self.title(), "teamId": format_linear_id(0), "updatedAt": self.format_timestamp()});
        let build_update = |previous_fields, fields| json!({"action": "update", "updatedFrom": previous_fields, "data": merge_objects(issue.clone(), fields)});
        merge_objects(
            json!({"type": "Issue", "action": "create", "actor": build_user(&self.actor)}),
            match &self.action {
                IssueAction::Create(_) => {
                    json!({"data": merge_objects(issue.clone(), json!({"id": resolve_id(format_linear_id(self.issue_number))}))})
                }
                IssueAction::Move(state) => {
                    build_update(json!({"stateId": "old"}), json!({"stateId": state, "state": {"name": state}}))
                }
                IssueAction::Assign(login) => build_update(
                    json!({"assigneeId": null}),
                    json!({"assigneeId": build_user(login)["id"], "assignee": build_user(login)}),
                ),
                IssueAction::Comment(text) => {
                    json!({"type": "Comment", "data": {"id": resolve_id(self.sequence_number.to_string()), "body": text, "issue": issue}})
                }
            },
        )
    }

    fn build_youtrack_payload(&self) -> Value {
        let user = json!({"login": self.actor});
        let timestamp = self.timestamp_millis();
        let build_update =
            |field| json!({"event": "issueUpdated", "updated": timestamp, "updatedBy": user, "changedFields": [field]});
        merge_objects(
            json!({"id": format!("APP-{}", self.issue_number), "summary": self.title(), "project": {"shortName": "APP"}}),
            match &self.action {
                IssueAction::Create(_) => json!({"event": "issueCreated", "created": timestamp, "reporter": user}),
                IssueAction::Move(state) => build_update(json!({"name": "State", "value": {"name": state}})),
                IssueAction::Assign(login) => build_update(json!({"name": "Assignee", "value": {"login": login}})),
                IssueAction::Comment(text) => {
                    json!({"event": "commentAdded", "comments": [{"text": text, "created": timestamp, "author": user}]})
                }
            },
        )
    }

    fn build_azure_payload(&self) -> Value {
        let build_user = |login: &str| json!({"id": format!("id-{login}"), "uniqueName": login});
        let fields = json!({"System.Title": self.title(), "System.TeamProject": "app", "System.ChangedBy": build_user(&self.actor)});
        let work_item = json!({"id": self.issue_number, "rev": self.sequence_number, "fields": fields});
        let build_update = |field: &str, value: Value| {
            let resource = json!({"id": 1, "workItemId": self.issue_number, "rev": self.sequence_number, "revision": work_item, "fields": {field: {"newValue": value}}});
            json!({"eventType": "workitem.updated", "resource": resource})
        };
        merge_objects(
            json!({"id": uuid::Uuid::new_v4(), "resourceContainers": {"collection": {"id": "acme"}}}),
            match &self.action {
                IssueAction::Create(_) => json!({"eventType": "workitem.created", "resource": work_item}),
                IssueAction::Move(state) => build_update("System.State", json!(state)),
                IssueAction::Assign(login) => build_update("System.AssignedTo", build_user(login)),
                IssueAction::Comment(text) => build_update("System.History", json!(format!("<div>{text}</div>"))),
            },
        )
    }
}

/// Returns `base` with each top-level field of `overrides` inserted or replaced.
pub fn merge_objects(mut base: Value, overrides: Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}
