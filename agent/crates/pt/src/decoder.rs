//! One buffer as a series of runs.

use crate::cue::{CueKind, Cues};
use crate::flow::{Opening, State, Walk};
use crate::reader::{Packets, find_psb};
use crate::{Cache, Code, Config, Event, Thread};

/// When and where a run begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// TSC ticks. No event of this or a later run is earlier.
    pub time: u64,
    /// The first instruction, which tells the kernel's runs from user runs. `None` if the run has no code and only
    /// reports a gap, or a stop inside one.
    pub address: Option<u64>,
    /// The run goes on from the last one, in the same address space. A PSB ends a run so that none is long.
    pub continues: bool,
}

/// Decodes one buffer, or a piece of one. See the [crate's example](crate).
pub struct Decoder<'t> {
    state: Box<State<'t>>,
}

impl<'t> Decoder<'t> {
    /// `trace` may begin and end in the middle of a packet. Decoding begins at its first PSB.
    pub fn new(config: &Config, trace: &'t [u8]) -> Self {
        Self::from_cues(config, Cues::new(Packets::new(config, trace), usize::MAX))
    }

    fn from_cues(config: &Config, cues: Cues<'t>) -> Self {
        Self { state: Box::new(State::new(config, cues)) }
    }

    /// Cuts `trace` at PSBs into pieces of `piece_len` bytes or somewhat more, to be decoded independently.
    ///
    /// One after another, the pieces give the events of [`Decoder::new`], except that each counts instructions from
    /// zero. The thread that runs at a cut is never inside a uprobe, so a new [`Thread`] serves for it. What a `Thread`
    /// would have carried across the cut, for a thread that is stopped or in a signal handler there, is lost without
    /// it: the kind of [`Resume`](crate::Resume), and a probed instruction at which it had stopped.
    pub fn split(config: &Config, trace: &'t [u8], piece_len: usize) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut piece = Self::new(config, trace);
        let mut previous = find_psb(trace, piece_len);
        while previous < trace.len() {
            let cut = find_psb(trace, previous + 1);
            let Some(next) = Self::from_cut(config, trace, previous, cut) else {
                previous = cut;
                continue;
            };
            piece.state.cues.cut_at(cut);
            pieces.push(std::mem::replace(&mut piece, next));
            previous = find_psb(trace, cut.saturating_add(piece_len));
        }
        pieces.push(piece);
        pieces
    }

    /// The piece that begins at the PSB at `cut`, if that is a place to cut. The packets since the `previous` PSB set
    /// its clock.
    fn from_cut(config: &Config, trace: &'t [u8], previous: usize, cut: usize) -> Option<Self> {
        let mut cues = Cues::new(Packets::from_psb(config, trace, previous), cut);
        let psb = cues.skip_past_cut().filter(|cue| cue.kind == CueKind::Psb)?;
        let mut ahead = cues.clone();
        ahead.top_up();
        // A uprobe's slot or trampoline has at most one branch before tracing stops or the probed code is reached.
        (ahead.peek(0).is_branch() && ahead.peek(1).is_branch()).then(|| {
            let mut piece = Self::from_cues(config, cues);
            piece.state.open_at(psb, Opening::Continue);
            piece
        })
    }

    /// The run that [`run`](Self::run) will decode, or `None` at the end. Asking again gives the same answer.
    pub fn next_run(&mut self) -> Option<Run> {
        let opening = self.state.seek()?;
        Some(Run {
            time: self.state.time,
            address: (!matches!(opening, Opening::Only(_))).then_some(self.state.ip),
            continues: opening == Opening::Continue,
        })
    }

    /// Decodes the next run. It ends when tracing stops, on entering or leaving the kernel, at a gap and at a PSB.
    /// It may have no events.
    ///
    /// `cache` must have been used only with this `code`. The kernel's runs can have a cache of their own, and leave
    /// `thread` as it is unless packets are lost.
    #[inline]
    pub fn run(&mut self, code: &mut dyn Code, cache: &mut Cache, thread: &mut Thread, mut sink: impl FnMut(Event)) {
        let state = &mut *self.state;
        let mut running = Walk::new(state, code, cache, thread, &mut sink, false).open();
        while running {
            if !thread.place.in_trampoline() {
                state.follow_blocks(code, cache, &mut sink);
            }
            running = Walk::new(state, code, cache, thread, &mut sink, false).step_to_branch();
        }
    }

    /// Like [`run`](Self::run), but slower, and with a [`Kind::Instruction`](crate::Kind::Instruction) event for each
    /// instruction.
    pub fn run_instructions(
        &mut self,
        code: &mut dyn Code,
        cache: &mut Cache,
        thread: &mut Thread,
        mut sink: impl FnMut(Event),
    ) {
        let mut walk = Walk::new(&mut self.state, code, cache, thread, &mut sink, true);
        if walk.open() {
            while walk.step_to_branch() {}
        }
    }

    /// How many instructions have been walked.
    pub fn instructions(&self) -> u64 {
        self.state.instructions
    }

    /// How far into the buffer packets have been read, for showing progress. This is a little ahead of the events.
    pub fn offset(&self) -> usize {
        self.state.cues.offset()
    }
}
