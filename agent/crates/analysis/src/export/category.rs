//! How a slice of an exported timeline is known.

use crate::recording::Recording;
use crate::timeline::{Basis, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Category {
    Traced = 1,
    Inferred,
    Estimated,
    Measured,
    Gap,
    Trigger,
    State,
    Wake,
}

impl Category {
    pub const ALL: [Self; 8] = [
        Self::Traced,
        Self::Inferred,
        Self::Estimated,
        Self::Measured,
        Self::Gap,
        Self::Trigger,
        Self::State,
        Self::Wake,
    ];

    #[inline]
    pub fn of(recording: &Recording, span: Span) -> Self {
        match span.basis {
            Basis::Called | Basis::Resumed => Self::Traced,
            Basis::Inferred => Self::Inferred,
            Basis::Sampled => Self::Estimated,
            Basis::Measured if recording.symbols.frame(span.frame).is_lost() => Self::Gap,
            Basis::Measured => Self::Measured,
            Basis::Trigger => Self::Trigger,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Traced => "traced",
            Self::Inferred => "inferred",
            Self::Estimated => "estimated",
            Self::Measured => "measured",
            Self::Gap => "gap",
            Self::Trigger => "trigger",
            Self::State => "state",
            Self::Wake => "wake",
        }
    }
}
