//! Synthetic events in the shape of GitHub's, with their mix of repeated URLs, hashes and prose.

use super::load::KEY_PLACEHOLDER;
use fastrand::Rng;
use serde_json::{Value, json};

const SAMPLE_WORDS: &str = "the a of to in when after before with without fix add remove rename retry cache index query \
    queue worker timeout header parser config build release migration schema test flaky slow memory leak lock race \
    upload export invoice account session token locale button layout mobile search filter report dashboard alert \
    customers staging production rollback because should never always already only again during between";
const USER_LINKS: &str =
    "html followers following gists starred subscriptions organizations repos events received_events";
const REPOSITORY_LINKS: &str = "html forks keys collaborators teams hooks issue_events events assignees branches tags \
    blobs git_tags git_refs trees statuses languages stargazers contributors subscribers subscription commits \
    git_commits comments issue_comment contents compare merges archive downloads issues pulls milestones \
    notifications labels releases deployments";

#[derive(Clone, Copy)]
pub enum BodySize {
    /// A push, of 1 KB.
    Small,
    /// A pull request, of 21 KB.
    Large,
}

impl BodySize {
    /// Generates a different event for each `seed`. It contains [`KEY_PLACEHOLDER`], so that every request is unique.
    pub fn generate_json(self, seed: u64) -> String {
        let mut generator = PayloadGenerator(Rng::with_seed(seed));
        let (mut event, text_pointer, size) = match self {
            Self::Small => (generator.generate_push_event(), "/head_commit/message", 1024),
            Self::Large => (generator.generate_pull_request_event(), "/pull_request/body", 21 * 1024),
        };
        let text_length = size - event.to_string().len();
        *event.pointer_mut(text_pointer).expect("each event has a field at `text_pointer`") =
            generator.generate_text(text_length).into();
        event.to_string()
    }
}

struct PayloadGenerator(Rng);

impl PayloadGenerator {
    fn generate_word(&mut self) -> &'static str {
        self.0.choice(SAMPLE_WORDS.split(' ').collect::<Vec<_>>()).unwrap_or_default()
    }

    fn generate_text(&mut self, length: usize) -> String {
        let mut text = String::new();
        while text.len() < length {
            text += &if self.0.u8(..12) == 0 {
                self.generate_hash()[..9].to_owned()
            } else {
                self.generate_word().to_owned()
            };
            text.push(' ');
        }
        text[..length].into()
    }

    fn generate_hash(&mut self) -> String {
        (0..40).map(|_| self.0.digit(16)).collect()
    }

    fn generate_timestamp(&mut self) -> String {
        flowtrig::model::Timestamp::from_seconds(self.0.i64(1_600_000_000..1_800_000_000)).to_string()
    }

    /// An object with ids, and a URL under `path` for each of `links`.
    fn generate_resource(&mut self, path: &str, links: &str, mut fields: Value) -> Value {
        fields["id"] = self.0.u32(..).into();
        fields["node_id"] = (0..24).map(|_| self.0.alphanumeric()).collect::<String>().into();
        fields["url"] = format!("https://api.forge.example/{path}").into();
        for link in links.split_whitespace() {
            fields[format!("{link}_url")] = format!("https://api.forge.example/{path}/{link}").into();
        }
        fields
    }

    fn generate_user(&mut self, links: &str) -> Value {
        let login = format!("{}-{}", self.generate_word(), self.0.u16(..));
        self.generate_resource(
            &format!("users/{login}"),
            links,
            json!({ "login": login, "type": "User", "site_admin": false }),
        )
    }

    fn generate_repository(&mut self, name: &str) -> Value {
        let fields = json!({
            "full_name": name, "private": true, "owner": self.generate_user(USER_LINKS), "description": self.generate_text(80),
            "created_at": self.generate_timestamp(), "pushed_at": self.generate_timestamp(), "size": self.0.u16(..), "forks": self.0.u8(..),
            "open_issues": self.0.u8(..), "archived": false, "license": null, "default_branch": "main",
            "topics": [self.generate_word(), self.generate_word(), self.generate_word()],
        });
        self.generate_resource(&format!("repos/{name}"), REPOSITORY_LINKS, fields)
    }

    fn generate_push_event(&mut self) -> Value {
        let name = format!("acme/{}", self.generate_word());
        json!({
            "delivery": KEY_PLACEHOLDER, "ref": "refs/heads/main", "before": self.generate_hash(), "after": self.generate_hash(), "forced": false,
            "repository": self.generate_resource(&format!("repos/{name}"), "", json!({ "full_name": name, "private": true })),
            "sender": self.generate_user(""),
            "head_commit": {
                "id": self.generate_hash(), "tree_id": self.generate_hash(), "message": "", "timestamp": self.generate_timestamp(),
                "modified": [format!("src/{}.rs", self.generate_word()), format!("docs/{}.md", self.generate_word())],
            },
        })
    }

    fn generate_pull_request_event(&mut self) -> Value {
        let name = format!("acme/{}", self.generate_word());
        let number = self.0.u16(..);
        let repository = self.generate_repository(&name);
        let [head, base] = [self.generate_word(), "main"].map(
            |branch| json!({ "ref": branch, "sha": self.generate_hash(), "user": repository["owner"], "repo": repository }),
        );
        let fields = json!({
            "number": number, "state": "open", "title": self.generate_text(60), "user": self.generate_user(USER_LINKS), "body": "",
            "created_at": self.generate_timestamp(), "updated_at": self.generate_timestamp(), "merged_at": null, "merge_commit_sha": self.generate_hash(),
            "requested_reviewers": [self.generate_user(USER_LINKS), self.generate_user(USER_LINKS)], "head": head, "base": base,
            "draft": false, "additions": self.0.u16(..), "deletions": self.0.u8(..), "author_association": "MEMBER",
        });
        let links = "html diff patch issue commits review_comments comments statuses";
        json!({
            "delivery": KEY_PLACEHOLDER, "action": "opened", "number": number,
            "pull_request": self.generate_resource(&format!("repos/{name}/pulls/{number}"), links, fields),
            "repository": repository, "sender": self.generate_user(USER_LINKS),
        })
    }
}
