//! Whole engines on mock NICs, in the machines that `tests/machines` describes.

mod ceilings;
mod faults;
mod machines;
mod rig;
mod transfers;
