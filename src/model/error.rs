//! The error type: a kind for programs, and a cause and a hint for users.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an error, which decides how a caller reacts.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::IntoStaticStr,
    strum::VariantArray,
    strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum ErrorKind {
    Invalid,
    NotFound,
    /// The request is valid, but not possible in the current state.
    Refused,
    Unauthorized,
    Forbidden,
    TooLarge,
    /// A retry can succeed: the disk, the network or a remote service failed.
    Unavailable,
    /// A bug, a panic or a stored row that cannot be decoded. A retry fails in the same way.
    Internal,
}
impl_string_enum!(ErrorKind);

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
    /// The keys that lead to the invalid value in a definitions file, outermost first.
    pub path: Vec<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), hint: None, path: Vec::new() }
    }

    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn not_found(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub fn unauthorized(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unauthorized, message)
    }

    pub fn forbidden(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Forbidden, message)
    }

    pub fn too_large(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::TooLarge, message)
    }

    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, format_args!("internal error: {message}"))
    }

    /// A `NotFound` error for `name`, which suggests the most similar of `candidates`.
    pub fn from_unknown_name<S: AsRef<str>>(
        kind_name: &str,
        name: &str,
        candidates: impl IntoIterator<Item = S>,
    ) -> Self {
        Self::not_found(format!("there is no {kind_name} {name:?}"))
            .with_hint(format!("`flowtrig {kind_name} list` shows what exists"))
            .with_suggestion(name, candidates)
    }

    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Replaces the hint with the candidate most similar to `input`, if it reaches `MIN_SIMILARITY`.
    pub fn with_suggestion<S: AsRef<str>>(self, input: &str, candidates: impl IntoIterator<Item = S>) -> Self {
        const MIN_SIMILARITY: f64 = 0.8;
        let input = input.to_lowercase();
        let scored_candidates = candidates
            .into_iter()
            .map(|candidate| (strsim::jaro_winkler(&input, &candidate.as_ref().to_lowercase()), candidate));
        match scored_candidates.max_by(|(left_score, _), (right_score, _)| left_score.total_cmp(right_score)) {
            Some((score, nearest)) if score >= MIN_SIMILARITY => {
                self.with_hint(format!("did you mean {:?}?", nearest.as_ref()))
            }
            _ => self,
        }
    }

    /// Prefixes the message with `context`.
    pub fn with_context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Prepends `key` to the path of the invalid value.
    pub fn with_path_prefix(mut self, key: impl fmt::Display) -> Self {
        self.path.insert(0, key.to_string());
        self
    }

    /// The path and the message, without the hint.
    pub fn format_cause(&self) -> String {
        match self.path.as_slice() {
            [] => self.message.clone(),
            path => format!("{}: {}", path.join("."), self.message),
        }
    }
}

/// One line: the cause, then the hint.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_cause())?;
        if let Some(hint) = &self.hint {
            write!(f, "; {hint}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::invalid(error)
    }
}

/// [`Error::with_context`] and [`Error::with_path_prefix`] for results.
pub trait ErrorContext<T> {
    fn with_context<D: fmt::Display>(self, context: impl FnOnce() -> D) -> Result<T>;
    fn with_path_prefix(self, key: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> ErrorContext<T> for Result<T, E> {
    fn with_context<D: fmt::Display>(self, context: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().with_context(context()))
    }

    fn with_path_prefix(self, key: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.into().with_path_prefix(key))
    }
}
