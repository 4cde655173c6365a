//! Frames, the handshake, contact URIs and the messages between rankrun's processes.
