//! Each thread's nested slices.

use rustc_hash::FxHashMap;

use super::proto;
use super::stream::{Stream, Track};
use crate::Error;
use crate::export::category::Category;
use crate::export::just_before;
use crate::export::part::Part;
use crate::recording::{Recording, ThreadId, Trigger};
use crate::symbols::FrameId;
use crate::timeline::{Basis, Sink, Span};

/// Perfetto refuses slices nested much deeper than this.
const MAX_DEPTH: usize = 250;

pub fn write(part: &Part, stream: &mut Stream) -> Result<(), Error> {
    let recording = part.recording;
    let lanes = vec![Lane::default(); recording.threads.len()];
    let mut writer = Writer { recording, stream, ids: FxHashMap::default(), lanes, cut: 0 };
    part.replay(&mut writer)?;
    if let Some(trigger) = part.instant() {
        writer.trigger(trigger, trigger.hit.time, proto::INSTANT);
    }
    if writer.cut > 0 {
        recording.warn(format!("{} slices nested more than {MAX_DEPTH} deep are left out", writer.cut));
    }
    Ok(())
}

#[derive(Clone, Default)]
struct Lane {
    depth: usize,
    /// The depth of the trigger's slice while it is open. It is never left out.
    trigger_depth: Option<usize>,
    /// When its outermost slice so far began.
    first: Option<u64>,
}

struct Writer<'a, 's> {
    recording: &'a Recording<'a>,
    stream: &'a mut Stream<'s>,
    /// By process, frame and call site: the ids of the name, and of the line of the call.
    ids: FxHashMap<(u32, FrameId, u64), (u32, u32)>,
    lanes: Vec<Lane>,
    cut: u64,
}

impl Writer<'_, '_> {
    fn trigger(&mut self, trigger: &Trigger, time: u64, kind: u32) {
        let annotate = |(name, value): (&str, &str)| proto::Annotation { name: name.into(), value: value.into() };
        let annotations = trigger.notes().map(annotate).collect();
        let event = proto::Event::named(kind, Category::Trigger, trigger.hit.site.name.clone());
        self.stream.event(Track::Calls(trigger.thread), time, proto::Event { annotations, ..event });
    }

    #[inline]
    fn begin(&mut self, id: ThreadId, time: u64, span @ Span { frame, site, .. }: Span) {
        let thread = &self.recording.threads[id];
        let (name, line) = *self.ids.entry((thread.pid, frame, site)).or_insert_with(|| {
            let line = (site != 0).then(|| self.recording.symbols.call_line(thread.space.place(site, time), frame));
            (self.stream.name_id(frame), line.flatten().map_or(0, |line| self.stream.line_id(line)))
        });
        self.stream.begin(Track::Calls(id), time, Category::of(self.recording, span), name, line);
    }
}

impl Sink for Writer<'_, '_> {
    #[inline]
    fn enter(&mut self, thread: ThreadId, time: u64, span: Span) {
        let lane = &mut self.lanes[thread];
        lane.first.get_or_insert(time);
        lane.depth += 1;
        match (span.basis, &self.recording.trigger) {
            (Basis::Trigger, Some(trigger)) => {
                lane.trigger_depth = Some(lane.depth);
                self.trigger(trigger, time, proto::SLICE_BEGIN);
            }
            _ if lane.depth > MAX_DEPTH => self.cut += 1,
            _ => self.begin(thread, time, span),
        }
    }

    #[inline]
    fn leave(&mut self, thread: ThreadId, time: u64) {
        let lane = &mut self.lanes[thread];
        let depth = lane.depth;
        lane.depth -= 1;
        if lane.trigger_depth.take_if(|trigger| *trigger == depth).is_some() || depth <= MAX_DEPTH {
            self.stream.end(Track::Calls(thread), time);
        }
    }

    fn enclose(&mut self, thread: ThreadId, frame: FrameId) {
        let lane = &mut self.lanes[thread];
        let time = just_before(&mut lane.first);
        lane.depth += 1;
        self.begin(thread, time, Span::new(frame, Basis::Inferred));
    }
}
