//! The `definitions` and `routes` tables: every revision of each queue, source, trigger and schedule.

use crate::{
    model::{Definition, DefinitionKind, Error, EventRoute, Name, Result, Timestamp},
    store::{
        Db, PageRange, WriteDb,
        pagination::{IndexSpec, build_filter},
    },
};

record!(
    Definition,
    "definitions",
    id,
    kind,
    name,
    spec,
    owner,
    file,
    workflow,
    version,
    paused_at,
    followed_run_id,
    valid_from_revision,
    valid_until_revision,
    saved_at,
    ended_at
);

pub fn insert(db: &WriteDb, definition: &Definition, routes: &[EventRoute]) -> Result<()> {
    let id = db.insert_record(definition)?;
    for route in routes {
        db.execute("REPLACE INTO routes VALUES (?, ?, ?)", (route, i64::MAX, id))?;
    }
    Ok(())
}

/// Ends the validity of the definition `id` and its routes at `revision`, when it is replaced or removed.
pub fn end_revision(db: &WriteDb, id: i64, revision: i64, now: Timestamp) -> Result<()> {
    db.execute("UPDATE definitions SET valid_until_revision = ?, ended_at = ? WHERE id = ?", (revision, now, id))?;
    db.execute("UPDATE routes SET valid_until_revision = ? WHERE definition_id = ?", (revision, id)).map(drop)
}

pub fn find(db: &Db, kind: DefinitionKind, name: &Name) -> Result<Option<Definition>> {
    db.find_record("WHERE valid_until_revision IS NULL AND kind = ? AND name = ?", (kind, name))
}

/// Whether `file` defines any current definition or any workflow version that is not retired.
pub fn exists_for_file(db: &Db, file: &str) -> Result<bool> {
    let sql =
        "SELECT 1 FROM definitions INDEXED BY definitions_current WHERE valid_until_revision IS NULL AND file = ?1
               UNION ALL SELECT 1 FROM workflows WHERE retired_at IS NULL AND file = ?1 LIMIT 1";
    Ok(db.query_value::<bool>(sql, [file])?.is_some())
}

pub fn get(db: &Db, kind: DefinitionKind, name: &Name) -> Result<Definition> {
    if let Some(definition) = find(db, kind, name)? {
        return Ok(definition);
    }

    let error = Error::from_unknown_name(kind.as_str(), name, list_names(db, kind)?);
    if matches!(kind, DefinitionKind::Trigger | DefinitionKind::Schedule)
        && let Some(Definition { kind: actual_kind, .. }) = find_rule(db, name)?
    {
        return Err(error.with_hint(format!("that name is a {actual_kind}; use `flowtrig {actual_kind}`")));
    }
    Err(error)
}

/// Returns the current trigger or schedule `name`. Triggers and schedules share one namespace.
pub fn find_rule(db: &Db, name: &Name) -> Result<Option<Definition>> {
    db.find_record(
        "INDEXED BY definitions_current WHERE valid_until_revision IS NULL AND kind IN ('trigger', 'schedule')
         AND name = ?",
        [name],
    )
}

/// Returns the newest revision of the definition, even if the definition has been removed.
pub fn find_latest_revision(db: &Db, kind: DefinitionKind, name: &Name) -> Result<Option<Definition>> {
    db.find_record("WHERE name = ? AND kind = ? ORDER BY id DESC LIMIT 1", (name, kind))
}

/// Returns the newest revision of the trigger or schedule `name` that was saved at or before `time`.
pub fn find_rule_at(db: &Db, name: &Name, time: Timestamp) -> Result<Option<Definition>> {
    db.find_record(
        "WHERE name = ? AND kind IN ('trigger', 'schedule') AND saved_at <= ? ORDER BY id DESC LIMIT 1",
        (name, time),
    )
}

pub fn list_names(db: &Db, kind: DefinitionKind) -> Result<Vec<Name>> {
    db.query_values("SELECT name FROM definitions WHERE valid_until_revision IS NULL AND kind = ?", [kind])
}

pub fn count_by_kind(db: &Db, kind: DefinitionKind) -> Result<u32> {
    Ok(db
        .query_value("SELECT count(*) FROM definitions WHERE valid_until_revision IS NULL AND kind = ?", [kind])?
        .unwrap_or(0))
}

pub fn list_by_kind(db: &Db, kind: DefinitionKind) -> Result<Vec<Definition>> {
    db.select_records("WHERE valid_until_revision IS NULL AND kind = ? ORDER BY name", [kind])
}

/// Returns all current triggers, followed by all current schedules.
pub fn list_rules(db: &Db) -> Result<Vec<Definition>> {
    Ok([list_by_kind(db, DefinitionKind::Trigger)?, list_by_kind(db, DefinitionKind::Schedule)?].concat())
}

pub fn list_page(db: &Db, kind: DefinitionKind, range: PageRange) -> Result<Vec<Definition>> {
    let index: IndexSpec = ("definitions_by_kind", &["is_current", "kind"]);
    db.select_page(
        "definitions",
        &[index],
        &[build_filter("is_current", &Some(true)), build_filter("kind", &Some(kind))],
        range,
    )
}

/// Returns the triggers that subscribed to `route` at `revision`, ordered by name.
pub fn list_by_route(db: &Db, route: &EventRoute, revision: i64) -> Result<Vec<Definition>> {
    let clauses = "WHERE id IN (SELECT definition_id FROM routes WHERE route = ?1 AND valid_until_revision > ?2)
         AND valid_from_revision <= ?2 ORDER BY name";
    db.select_records(clauses, (route, revision))
}

pub fn list_by_workflow(db: &Db, workflow: &Name) -> Result<Vec<Definition>> {
    db.select_records("WHERE valid_until_revision IS NULL AND workflow = ?", [workflow])
}

/// Saves `owner`, `file` and `paused_at`. They are not part of `spec`, so no revision is created.
pub fn update(db: &WriteDb, definition: &Definition) -> Result<()> {
    let Definition { id, owner, file, paused_at, .. } = definition;
    db.execute("UPDATE definitions SET owner = ?, file = ?, paused_at = ? WHERE id = ?", (owner, file, paused_at, id))
        .map(drop)
}

pub fn list_by_owner(db: &Db, owner: &Name) -> Result<Vec<Definition>> {
    db.select_records("INDEXED BY definitions_current WHERE valid_until_revision IS NULL AND owner = ?", [owner])
}
