//! The version of the state files and of the supervisor's protocol.

/// A supervisor writes a state file in the version of the request that started its command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProtocolVersion {
    /// State files are under `runs/`, and the supervisor creates them. Messages and state files have no version number.
    V1 = 1,
    /// State files are under `state/`, and the daemon creates them.
    V2 = 2,
}

impl ProtocolVersion {
    pub const CURRENT: Self = Self::V2;

    /// Returns `None` for a version that this release does not support.
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::V1, Self::V2].into_iter().find(|version| version.number() == number)
    }

    pub fn number(self) -> u32 {
        self as u32
    }
}
