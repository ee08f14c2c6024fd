//! Finding the next run while tracing is off or the flow is lost.

use super::{Opening, State};
use crate::cue::CueKind;
use crate::{Cause, Gap, Kind, is_kernel};

impl State<'_> {
    /// How the next run begins, with `time` and `ip` set for it.
    pub fn seek(&mut self) -> Option<Opening> {
        self.cues.top_up();
        if self.opening == Some(Opening::Continue) && self.cues.peek(0).kind == CueKind::Cut {
            return None;
        }
        while self.opening.is_none() {
            self.cues.top_up();
            let cue = self.cues.peek(0);
            self.time = cue.time;
            match cue.kind {
                CueKind::End | CueKind::Cut | CueKind::More => return None,
                // The run itself takes these.
                CueKind::Interrupt | CueKind::Tsx(_) => {
                    self.open_at(cue, Opening::Found { quiet: false });
                    break;
                }
                CueKind::Tnt | CueKind::Tip if self.lost.is_none() => {
                    self.report_gap(Gap::Mismatch);
                    break;
                }
                CueKind::Start => self.open_at(cue, Opening::Start),
                CueKind::Tip if self.can_resume_at_tip() => {
                    let in_kernel = is_kernel(self.ip) && matches!(self.lost, Some(Gap::NoCode | Gap::Mismatch));
                    let leaves_kernel = in_kernel && !is_kernel(cue.ip);
                    self.open_at(cue, if leaves_kernel { Opening::Start } else { Opening::Found { quiet: true } });
                }
                CueKind::Passes if !self.is_off_after_all() => {
                    self.open_at(cue, Opening::Found { quiet: self.lost == Some(Gap::NoCode) });
                }
                CueKind::Psb | CueKind::PsbOff => {
                    self.pass_psb();
                    if cue.kind == CueKind::Psb && !self.is_off_after_all() {
                        self.open_at(cue, Opening::Found { quiet: false });
                    }
                }
                // After an overflow, tracing may have been off already (erratum APL11).
                CueKind::Stop if self.lost.is_some_and(|gap| gap != Gap::Overflow) => {
                    (self.lost, self.opening) = (None, Some(Opening::Only(Kind::Stop(Cause::Other))));
                }
                CueKind::Lost(gap) => self.report_gap(gap),
                CueKind::Frequency(ratio) => self.unreported[0] = Some(Kind::Frequency { ratio }),
                CueKind::TsxUnseen(step) => self.unreported[1] = Some(Kind::Tsx(step)),
                _ => {}
            }
            self.cues.take();
        }
        self.opening
    }

    fn report_gap(&mut self, gap: Gap) {
        self.lose(gap);
        self.opening = Some(Opening::Only(Kind::Gap(gap)));
    }

    /// If TIPs are deferred, outcomes that were skipped before one may belong after it.
    fn can_resume_at_tip(&self) -> bool {
        !(self.errata.defers_tips || self.deferred)
    }

    /// Whether the address in the next cue came with tracing off (errata BDM70 and APL12).
    fn is_off_after_all(&self) -> bool {
        matches!(self.cues.upcoming().nth(1), Some((CueKind::Start | CueKind::PsbOff, _)))
    }
}
