//! Whole engines on mock NICs, in the machines that `fixtures/hosts` describes.

mod ceilings;
mod faults;
mod machines;
mod rig;
mod transfers;
