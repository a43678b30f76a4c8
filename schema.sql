-- flowtrig's database. Times are milliseconds since the Unix epoch.
--
-- The work is always in rows: whatever waits has a `due` time or an index by which its release
-- finds it. Those indexes are partial, so they stay as small as the work in hand.

CREATE TABLE meta (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    -- Counts changes to the definitions, so that an event can say which ones it met.
    revision  INTEGER NOT NULL,
    -- Random, and new with each change to definitions, users or secrets. Caches are keyed on it:
    -- a counter would be reused after a rollback.
    stamp     INTEGER NOT NULL,
    retention INTEGER,
    -- The file that set the retention, and may therefore remove it.
    retention_file TEXT,
    -- Set by `restore`. Nothing starts until an admin clears it.
    restored  INTEGER
) STRICT;
INSERT INTO meta (id, revision, stamp) VALUES (1, 0, random());

-- What is known of the wall clock, so that a jump deletes nothing. It may have no row yet.
CREATE TABLE clock (
    id            INTEGER PRIMARY KEY CHECK (id = 1),
    observed_at   INTEGER NOT NULL,
    -- The last time that was not in doubt, and the highest such time.
    trusted_at    INTEGER NOT NULL,
    high_water_at INTEGER NOT NULL,
    -- The targets of the first and last forward jumps that are less than a day old.
    first_jump_at INTEGER,
    last_jump_at  INTEGER
) STRICT;

-- People and secrets ---------------------------------------------------------------------------

CREATE TABLE users (
    name    TEXT PRIMARY KEY,
    role    TEXT NOT NULL CHECK (role IN ('member', 'admin')),
    created INTEGER NOT NULL
) STRICT;

CREATE TABLE tokens (
    hash    BLOB PRIMARY KEY,
    name    TEXT NOT NULL,
    user    TEXT NOT NULL,
    scope   TEXT NOT NULL,
    run     INTEGER,
    -- 'api' for a bearer token, 'link' for a one-time sign-in, 'session' for a browser.
    purpose TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX tokens_by_name ON tokens (user, name) WHERE purpose = 'api';
CREATE INDEX tokens_by_expiry ON tokens (expires);

CREATE TABLE secrets (
    holder  TEXT NOT NULL,
    name    TEXT NOT NULL,
    sealed  BLOB NOT NULL,
    updated INTEGER NOT NULL,
    PRIMARY KEY (holder, name)
) STRICT;

-- The names, never the values, in the last daemon's environment: a client command needs them
-- to tell whether a start has its secrets.
CREATE TABLE environment (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

-- Definitions ----------------------------------------------------------------------------------

-- Every revision of every queue, source, trigger and schedule. The old ones explain old events.
CREATE TABLE definitions (
    id       INTEGER PRIMARY KEY,
    kind     TEXT NOT NULL,
    name     TEXT NOT NULL,
    spec     TEXT NOT NULL,
    owner    TEXT NOT NULL,
    -- The file that defines it, and may therefore remove it.
    file     TEXT,
    workflow TEXT,
    -- NULL follows the latest version.
    version  INTEGER,
    paused   INTEGER,
    follows  INTEGER,
    since    INTEGER NOT NULL,
    until    INTEGER,
    live     INTEGER AS (until IS NULL),
    saved    INTEGER NOT NULL,
    ended    INTEGER,
    CONSTRAINT ends_with_its_time CHECK ((until IS NULL) = (ended IS NULL))
) STRICT;
CREATE UNIQUE INDEX definitions_current ON definitions (kind, name) WHERE until IS NULL;
CREATE INDEX definitions_by_kind ON definitions (live, kind);
CREATE INDEX definitions_by_name ON definitions (name, id);
CREATE INDEX definitions_by_workflow ON definitions (workflow) WHERE until IS NULL AND workflow IS NOT NULL;

-- Where each revision of a trigger listens. `until` is the definition's, or the largest integer.
CREATE TABLE routes (
    route      TEXT NOT NULL,
    until      INTEGER NOT NULL,
    definition INTEGER NOT NULL,
    PRIMARY KEY (route, until, definition)
) STRICT, WITHOUT ROWID;
CREATE INDEX routes_by_definition ON routes (definition);

-- A version's spec never changes.
CREATE TABLE workflows (
    name      TEXT NOT NULL,
    version   INTEGER NOT NULL,
    spec      TEXT NOT NULL,
    -- Made by a trigger's or schedule's `run`.
    shorthand INTEGER NOT NULL,
    file      TEXT,
    published INTEGER NOT NULL,
    retired   INTEGER,
    PRIMARY KEY (name, version)
) STRICT;

-- Where each schedule has got to. The row outlives its definition.
CREATE TABLE schedules (
    name      TEXT PRIMARY KEY,
    -- The keys that decide when it ticks. When they change, it starts afresh.
    timetable TEXT NOT NULL,
    anchor    INTEGER NOT NULL,
    -- Every tick up to here is accounted for.
    cursor    INTEGER NOT NULL,
    -- The next tick, with its jitter. NULL when paused, removed or finished.
    due       INTEGER,
    -- The cursor before a backward jump of the clock reset it.
    rewound_from INTEGER
) STRICT;
CREATE INDEX schedules_due ON schedules (due) WHERE due IS NOT NULL;
CREATE INDEX schedules_by_cursor ON schedules (cursor) WHERE due IS NOT NULL;

-- The ledger -----------------------------------------------------------------------------------

CREATE TABLE events (
    id          INTEGER PRIMARY KEY,
    kind        TEXT NOT NULL,
    vendor_kind TEXT,
    source      TEXT,
    key         TEXT,
    time        INTEGER NOT NULL,
    received    INTEGER NOT NULL,
    hops        INTEGER NOT NULL,
    caused_by   TEXT,
    card        INTEGER,
    by          TEXT,
    via         TEXT,
    replay_of   INTEGER,
    delivery_id TEXT,
    deliveries  INTEGER NOT NULL,
    dated       INTEGER NOT NULL,
    route       TEXT NOT NULL,
    -- NULL for one of our own events that has yet to be matched.
    revision    INTEGER,
    identity    TEXT,
    facts       TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_route ON events (route);
CREATE INDEX events_by_kind ON events (kind, route);
CREATE INDEX events_by_time ON events (received);
CREATE INDEX events_by_identity ON events (identity) WHERE identity IS NOT NULL;
CREATE INDEX events_by_card ON events (card) WHERE card IS NOT NULL;
CREATE INDEX events_unmatched ON events (id) WHERE revision IS NULL;

CREATE TABLE bodies (
    event   INTEGER PRIMARY KEY,
    format  TEXT NOT NULL,
    charset TEXT NOT NULL,
    headers TEXT NOT NULL,
    names   TEXT NOT NULL,
    -- An LZ4 block, after its length.
    payload BLOB NOT NULL
) STRICT;

-- What makes a second delivery a duplicate: a hash of a delivery id, a tick or a body, with its scope.
CREATE TABLE deliveries (
    hash    BLOB PRIMARY KEY,
    event   INTEGER NOT NULL,
    -- How many events the delivery held, from `event` on.
    events  INTEGER NOT NULL,
    expires INTEGER
) STRICT, WITHOUT ROWID;
CREATE INDEX deliveries_by_expiry ON deliveries (expires) WHERE expires IS NOT NULL;

-- The last few deliveries that each source turned away.
CREATE TABLE rejections (
    id     INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    time   INTEGER NOT NULL,
    kind   TEXT NOT NULL,
    cause  TEXT NOT NULL
) STRICT;
CREATE INDEX rejections_by_source ON rejections (source);

CREATE TABLE dispatches (
    id         INTEGER PRIMARY KEY,
    event      INTEGER NOT NULL,
    trigger    TEXT,
    outcome    TEXT NOT NULL,
    reason     TEXT,
    detail     TEXT NOT NULL,
    due        INTEGER,
    run        INTEGER,
    key        TEXT,
    card       INTEGER,
    created    INTEGER NOT NULL,
    updated    INTEGER NOT NULL,
    history    TEXT NOT NULL,
    scope      TEXT,
    title      TEXT,
    time       INTEGER NOT NULL,
    first_tick INTEGER,
    burst      INTEGER,
    catch_up   INTEGER NOT NULL,
    -- The work list of holds: what this one waits for has changed, so the guards must evaluate it again.
    needs_evaluation INTEGER NOT NULL DEFAULT 0,
    CONSTRAINT once_for_each_event UNIQUE (event, trigger),
    CONSTRAINT a_start_has_its_run CHECK (outcome <> 'started' OR run IS NOT NULL),
    CONSTRAINT only_holds_fall_due CHECK (due IS NULL OR outcome = 'waiting')
) STRICT;
CREATE INDEX dispatches_by_trigger ON dispatches (trigger, outcome);
CREATE INDEX dispatches_by_outcome ON dispatches (outcome);
CREATE INDEX dispatches_by_card ON dispatches (card) WHERE card IS NOT NULL;
CREATE INDEX dispatches_by_tick ON dispatches (trigger, time) WHERE first_tick IS NOT NULL;
CREATE INDEX dispatches_by_burst ON dispatches (burst, trigger) WHERE burst IS NOT NULL;
CREATE INDEX holds_by_scope ON dispatches (scope, reason, trigger) WHERE outcome = 'waiting';
CREATE INDEX holds_by_trigger ON dispatches (trigger, reason) WHERE outcome = 'waiting';
CREATE INDEX holds_by_card ON dispatches (card) WHERE outcome = 'waiting' AND card IS NOT NULL;
CREATE INDEX holds_due ON dispatches (due) WHERE due IS NOT NULL;
CREATE INDEX holds_to_evaluate ON dispatches (id) WHERE needs_evaluation;

-- Requests to discard a trigger's holds, which are executed in batches.
CREATE TABLE hold_discards (
    id               INTEGER PRIMARY KEY,
    trigger          TEXT NOT NULL,
    -- NULL matches every reason.
    reason           TEXT,
    last_dispatch_id INTEGER NOT NULL,
    detail           TEXT NOT NULL,
    due_at           INTEGER NOT NULL
) STRICT;
CREATE INDEX hold_discards_by_trigger ON hold_discards (trigger);
CREATE INDEX hold_discards_due ON hold_discards (due_at);

-- The times of the latest starts in a bucket, for cooldowns, budgets and rates.
CREATE TABLE tallies (
    bucket  TEXT NOT NULL,
    number  INTEGER NOT NULL,
    time    INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (bucket, number)
) STRICT, WITHOUT ROWID;
CREATE INDEX tallies_by_expiry ON tallies (expires);

-- How many dispatches came to each outcome in each hour.
CREATE TABLE hourly (
    hour    INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    count   INTEGER NOT NULL,
    PRIMARY KEY (hour, outcome)
) STRICT, WITHOUT ROWID;

-- The answers to writes that carried an Idempotency-Key, sealed because some hold a new secret.
CREATE TABLE replies (
    hash    BLOB PRIMARY KEY,
    request BLOB NOT NULL,
    sealed  BLOB NOT NULL,
    expires INTEGER NOT NULL
) STRICT;
CREATE INDEX replies_by_expiry ON replies (expires);

-- Runs -----------------------------------------------------------------------------------------

CREATE TABLE runs (
    id            INTEGER PRIMARY KEY,
    workflow      TEXT NOT NULL,
    version       INTEGER NOT NULL,
    state         TEXT NOT NULL,
    owner         TEXT NOT NULL,
    event         INTEGER NOT NULL,
    card          INTEGER,
    origin        TEXT NOT NULL,
    trigger       TEXT,
    retry_of      INTEGER,
    previous      INTEGER,
    key           TEXT,
    queue         TEXT NOT NULL,
    priority      INTEGER NOT NULL,
    waiting_for   TEXT,
    waiting_on    TEXT,
    due           INTEGER,
    stopping      INTEGER NOT NULL,
    error         TEXT,
    created       INTEGER NOT NULL,
    started       INTEGER,
    ended         INTEGER,
    end_state     TEXT AS (iif(ended IS NULL, NULL, state)),
    input         INTEGER NOT NULL,
    hops          INTEGER NOT NULL,
    nonce         BLOB NOT NULL,
    workspace     TEXT,
    scope         TEXT,
    overlap_group TEXT,
    signal        TEXT,
    burst         INTEGER,
    gates         TEXT NOT NULL,
    step          INTEGER NOT NULL,
    attempt       INTEGER NOT NULL,
    blocked       INTEGER NOT NULL,
    replaced_by   INTEGER,
    -- The column that its card was in when the run was created.
    column_id     INTEGER,
    -- NULL if a move of the card does not affect the run.
    on_leave      TEXT,
    -- Somebody else has moved the card out of that column, or archived it.
    card_has_left INTEGER NOT NULL DEFAULT 0,
    CONSTRAINT ends_with_its_time
        CHECK ((state = 'succeeded' OR state = 'failed' OR state = 'cancelled') = (ended IS NOT NULL)),
    CONSTRAINT waits_for_something CHECK ((state = 'waiting') = (waiting_for IS NOT NULL))
) STRICT;
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_by_workflow ON runs (workflow);
CREATE INDEX runs_by_end ON runs (end_state, workflow) WHERE end_state IS NOT NULL;
CREATE INDEX runs_by_card ON runs (card) WHERE card IS NOT NULL;
CREATE INDEX runs_by_retry ON runs (retry_of) WHERE retry_of IS NOT NULL;
CREATE INDEX runs_queued ON runs (queue, priority DESC) WHERE state = 'queued' AND NOT blocked;
CREATE INDEX runs_queued_by_workflow ON runs (queue, workflow, priority DESC) WHERE state = 'queued' AND NOT blocked;
CREATE INDEX runs_resumable ON runs (queue, priority DESC) WHERE state = 'queued' AND NOT blocked AND started IS NOT NULL;
CREATE INDEX runs_active ON runs (scope) WHERE ended IS NULL AND scope IS NOT NULL;
CREATE INDEX runs_active_by_card ON runs (card) WHERE ended IS NULL AND card IS NOT NULL;
CREATE INDEX runs_due ON runs (due) WHERE due IS NOT NULL;
CREATE INDEX runs_by_signal ON runs (signal) WHERE signal IS NOT NULL;
CREATE INDEX runs_stopping ON runs (replaced_by) WHERE stopping;

-- Only a daemon begins an attempt, and it commits the row before the work starts.
CREATE TABLE attempts (
    run       INTEGER NOT NULL,
    step      INTEGER NOT NULL,
    number    INTEGER NOT NULL,
    state     TEXT NOT NULL,
    boot      TEXT,
    started   INTEGER NOT NULL,
    ended     INTEGER,
    failure   TEXT,
    error     TEXT,
    exit_code INTEGER,
    output    TEXT,
    PRIMARY KEY (run, step, number)
) STRICT, WITHOUT ROWID;
CREATE INDEX attempts_with_output ON attempts (ended) WHERE output IS NOT NULL;

-- The board ------------------------------------------------------------------------------------

CREATE TABLE columns (
    id       INTEGER PRIMARY KEY,
    name     TEXT NOT NULL,
    -- NULL once it is off the board. Archived cards still name it.
    position INTEGER,
    count    INTEGER NOT NULL DEFAULT 0
) STRICT;
INSERT INTO columns (name, position) VALUES ('Backlog', 0), ('Doing', 1), ('Done', 2);

CREATE TABLE cards (
    id          INTEGER PRIMARY KEY,
    title       TEXT NOT NULL,
    description TEXT NOT NULL,
    column_id   INTEGER NOT NULL,
    assignee    TEXT,
    created     INTEGER NOT NULL,
    moved       INTEGER NOT NULL,
    archived    INTEGER,
    open        INTEGER AS (archived IS NULL),
    streak      INTEGER NOT NULL DEFAULT 0,
    -- The newest run that existed when a person last moved the card.
    last_run_id_at_manual_move INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX cards_by_column ON cards (open, column_id);
CREATE INDEX cards_by_move ON cards (column_id, moved) WHERE archived IS NULL;
CREATE INDEX cards_by_assignee ON cards (assignee, open, column_id) WHERE assignee IS NOT NULL;

CREATE TRIGGER count_new_card AFTER INSERT ON cards BEGIN
    UPDATE columns SET count = count + 1 WHERE id = new.column_id;
END;
CREATE TRIGGER count_moved_card AFTER UPDATE OF column_id, archived ON cards BEGIN
    UPDATE columns SET count = count - (old.archived IS NULL) WHERE id = old.column_id;
    UPDATE columns SET count = count + (new.archived IS NULL) WHERE id = new.column_id;
END;

CREATE TABLE notes (
    id   INTEGER PRIMARY KEY,
    card INTEGER NOT NULL,
    time INTEGER NOT NULL,
    kind TEXT NOT NULL,
    by   TEXT NOT NULL,
    text TEXT NOT NULL
) STRICT;
CREATE INDEX notes_by_card ON notes (card);
CREATE INDEX notes_by_kind ON notes (card, kind);

-- Which card the events with a key are about. The link ends when the card is archived.
CREATE TABLE subjects (
    -- The route that the key belongs to, or '' for a key that is unique everywhere.
    realm TEXT NOT NULL,
    key   TEXT NOT NULL,
    card  INTEGER NOT NULL,
    PRIMARY KEY (realm, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX subjects_by_card ON subjects (card);

-- AUTOINCREMENT, because gates can be deleted and an id must not come to mean another gate.
CREATE TABLE gates (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    card    INTEGER NOT NULL,
    kind    TEXT NOT NULL,
    state   TEXT NOT NULL,
    verdict TEXT,
    reason  TEXT,
    failed  TEXT NOT NULL,
    links   TEXT NOT NULL,
    by      TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    ended   INTEGER,
    -- The column start that saw its result.
    seen_by INTEGER,
    CONSTRAINT ends_with_its_time CHECK ((state = 'pending') = (ended IS NULL)),
    CONSTRAINT stale_is_never_a_pass CHECK ((state = 'resolved') = (verdict IS NOT NULL))
) STRICT;
CREATE INDEX gates_by_card ON gates (card);
CREATE INDEX gates_by_state ON gates (state);
CREATE INDEX gates_due ON gates (expires) WHERE state = 'pending';

-- What a CI gate watches. The row stays after the gate has ended, so that a late answer is noticed.
CREATE TABLE watches (
    gate      INTEGER PRIMARY KEY,
    source    TEXT NOT NULL,
    watch     TEXT NOT NULL,
    status    TEXT,
    trouble   TEXT,
    last_read INTEGER,
    next_read INTEGER,
    failures  INTEGER NOT NULL,
    cue       TEXT,
    cued      INTEGER,
    steady    INTEGER
) STRICT;
CREATE INDEX watches_due ON watches (source, next_read) WHERE next_read IS NOT NULL;
CREATE INDEX watches_by_cue ON watches (cue) WHERE cue IS NOT NULL;

-- Outside services -----------------------------------------------------------------------------

-- The hooks at GitHub that send to each source. Every delivery before `synced` is stored.
CREATE TABLE hooks (
    source  TEXT NOT NULL,
    path    TEXT NOT NULL,
    number  INTEGER,
    synced  INTEGER NOT NULL,
    trouble TEXT,
    PRIMARY KEY (source, path),
    UNIQUE (source, number)
) STRICT, WITHOUT ROWID;

-- Which user each person in a chat is.
CREATE TABLE identities (
    source TEXT NOT NULL,
    person TEXT NOT NULL,
    user   TEXT NOT NULL,
    PRIMARY KEY (source, person)
) STRICT, WITHOUT ROWID;
CREATE INDEX identities_by_user ON identities (user);

CREATE TRIGGER unlink_removed_user AFTER DELETE ON users BEGIN
    DELETE FROM identities WHERE user = old.name;
END;

-- Calls that a waiting command has handed to the daemon, because only its environment has the token.
CREATE TABLE relays (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    source  TEXT NOT NULL,
    request TEXT NOT NULL,
    answer  TEXT,
    expires INTEGER NOT NULL
) STRICT;

-- Tracker writes and chat messages. Each is committed as 'sending' before its request goes out.
CREATE TABLE outbox (
    id        INTEGER PRIMARY KEY,
    source    TEXT NOT NULL,
    content   TEXT NOT NULL,
    run       INTEGER,
    dispatch  INTEGER,
    key       TEXT,
    lane      TEXT,
    channel   TEXT,
    state     TEXT NOT NULL,
    due       INTEGER,
    turn      INTEGER NOT NULL,
    by_daemon INTEGER NOT NULL,
    failures  INTEGER NOT NULL,
    error     TEXT,
    queued    INTEGER NOT NULL,
    sent      INTEGER,
    text      TEXT,
    mark      TEXT,
    echo      TEXT,
    made      TEXT,
    url       TEXT,
    CONSTRAINT only_open_parcels_fall_due CHECK (due IS NULL OR state = 'queued' OR state = 'sending')
) STRICT;
CREATE INDEX outbox_due ON outbox (source, due) WHERE due IS NOT NULL;
CREATE INDEX outbox_by_source ON outbox (source);
CREATE INDEX outbox_by_age ON outbox (queued);
CREATE INDEX outbox_in_flight ON outbox (id) WHERE state = 'sending';
CREATE INDEX outbox_by_lane ON outbox (lane) WHERE state IN ('queued', 'sending');
CREATE INDEX outbox_by_channel ON outbox (channel, due) WHERE state = 'queued';
CREATE INDEX outbox_by_mark ON outbox (mark, sent) WHERE mark IS NOT NULL;
CREATE UNIQUE INDEX outbox_by_key ON outbox (source, key) WHERE key IS NOT NULL;
CREATE UNIQUE INDEX one_status_for_a_dispatch ON outbox (dispatch) WHERE dispatch IS NOT NULL;
CREATE INDEX statuses_by_run ON outbox (run) WHERE dispatch IS NOT NULL;
