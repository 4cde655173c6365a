//! A job's key-value store, and the PMIx, PMI-1 and PMI-2 front ends to it.
