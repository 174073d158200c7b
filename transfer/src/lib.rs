//! Memory regions and the transports that move bytes between them.
