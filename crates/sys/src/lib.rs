//! Safe wrappers for the parts of Linux that rankrun uses.
