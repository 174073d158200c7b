//! The caller's end of the connection to the masters.
