//! Ranks the locations in a text trace of calls by the time spent in them.
