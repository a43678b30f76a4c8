//! The integration tests, as one binary so that they link once.

mod fakes;
mod harness;

mod api;
mod board;
mod chat;
mod ci_gates;
mod ci_readers;
mod clock;
mod clockwork;
mod commands;
mod crash;
mod definitions;
mod durability;
mod flow;
mod golden;
mod hooks;
mod interfaces;
mod layers;
mod manual;
mod memory;
mod model;
mod normalise;
mod pages;
mod people;
mod requests;
mod schedules;
mod serve;
mod snapshots;
mod supervision;
mod temporal;
mod trackers;
mod upgrade;
mod upkeep;
mod verify;
