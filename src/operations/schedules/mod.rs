//! Operations that manage, preview and manually fire schedules.

pub mod firing;
pub mod follow_up;
pub mod manage;
pub mod preview;
