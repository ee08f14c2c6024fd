//! Names with `*` in them.

/// The literal runs of a pattern, with a wildcard between each two.
#[derive(Clone, Debug)]
pub(crate) struct Glob(pub Vec<String>);

impl Glob {
    pub fn new(pattern: &str) -> Self {
        Self(pattern.split('*').map(str::to_owned).collect())
    }

    pub fn is_wild(&self) -> bool {
        self.0.len() > 1
    }

    pub fn matches(&self, text: &str) -> bool {
        match self.0.as_slice() {
            [first, middle @ .., last] => text
                .strip_prefix(first)
                .and_then(|rest| middle.iter().try_fold(rest, |rest, run| Some(rest.split_once(run)?.1)))
                .is_some_and(|rest| rest.ends_with(last)),
            only => only == [text],
        }
    }
}
