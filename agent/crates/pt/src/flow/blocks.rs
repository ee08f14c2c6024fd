//! The fast path: from block to block while the trace holds only TNT and TIP.

use super::State;
use crate::cache::{Block, Cache, Exit};
use crate::cue::CueKind;
use crate::{Code, Event, Kind};

impl State<'_> {
    /// Goes on to the start of the first block in which anything unusual may happen.
    #[inline]
    pub fn follow_blocks(&mut self, code: &mut dyn Code, cache: &mut Cache, sink: &mut impl FnMut(Event)) {
        if self.bitness != 64 || self.bits.is_empty() && !self.cues.peek(0).is_branch() {
            return;
        }
        let Some(mut index) = cache.find(code, self.ip) else { return };
        loop {
            index = self.follow_batch(index, code, cache, sink);
            let block = &cache.blocks[index as usize];
            self.ip = block.start;
            let goes_on = match block.exit {
                Exit::Undecoded => cache.decode(code, index),
                _ if self.patience == 0 => self.renew_patience(),
                _ => self.cues.top_up(),
            };
            if !goes_on {
                return;
            }
        }
    }

    /// Returns the first block that it cannot finish, having used none of the trace for it.
    #[inline]
    fn follow_batch(
        &mut self,
        mut index: u32,
        code: &mut dyn Code,
        cache: &mut Cache,
        sink: &mut impl FnMut(Event),
    ) -> u32 {
        let mut cues = &self.cues.queue[self.cues.at..];
        let (mut bits, mut time, mut instructions) = (self.bits, self.time, self.instructions);

        'blocks: while let [cue, later @ ..] = cues {
            let mut block = &cache.blocks[index as usize];
            while block.exit == Exit::Conditional {
                if bits.is_empty() {
                    if cue.kind != CueKind::Tnt {
                        break 'blocks;
                    }
                    (bits, time, cues) = (cue.bits, cue.time, later);
                    continue 'blocks;
                }
                instructions += u64::from(block.instructions);
                index = block.next[usize::from(bits.take())];
                block = &cache.blocks[index as usize];
            }

            let Block { branch: from, exit, next, instructions: count, .. } = *block;
            let return_address = from.wrapping_add(block.len.into());
            let (kind, to) = match exit {
                Exit::Call | Exit::JumpOut | Exit::Continues => {
                    if !cue.is_branch() && bits.is_empty() || self.patience == 0 {
                        break;
                    }
                    if exit == Exit::Continues {
                        self.patience -= 1;
                        (index, instructions) = (next[0], instructions + u64::from(count));
                        continue;
                    }
                    if !cache.is_decoded(code, next[1]) {
                        break;
                    }
                    self.patience -= 1;
                    if exit == Exit::Call {
                        self.returns.push(return_address, next[0]);
                        (Kind::Call { return_address }, next[1])
                    } else {
                        (Kind::Jump { indirect: false }, next[1])
                    }
                }
                Exit::Return if !bits.is_empty() => {
                    let Some((address, guess)) = self.returns.last().filter(|_| bits.first()) else { break };
                    let Some(to) = cache.confirm(guess, address).or_else(|| cache.find(code, address)) else { break };
                    bits.take();
                    self.returns.pop();
                    (Kind::Return, to)
                }
                Exit::ConditionalOut if !bits.is_empty() => {
                    if !bits.first() {
                        bits.take();
                        (index, instructions) = (next[0], instructions + u64::from(count));
                        continue;
                    }
                    if !cache.is_decoded(code, next[1]) {
                        break;
                    }
                    bits.take();
                    (Kind::Jump { indirect: false }, next[1])
                }
                Exit::Return | Exit::ConditionalOut if cue.kind == CueKind::Tnt => {
                    (bits, time, cues) = (cue.bits, cue.time, later);
                    continue;
                }
                Exit::Return | Exit::IndirectCall | Exit::IndirectJump
                    if cue.kind == CueKind::Tip && bits.is_empty() =>
                {
                    let Some(to) = cache.find(code, cue.ip) else { break };
                    (bits, time, cues) = (cue.bits, cue.time, later);
                    if exit == Exit::Return {
                        self.returns.pop();
                        (Kind::Return, to)
                    } else if exit == Exit::IndirectCall {
                        self.returns.push(return_address, next[0]);
                        (Kind::Call { return_address }, to)
                    } else {
                        (Kind::Jump { indirect: true }, to)
                    }
                }
                _ => break,
            };
            (index, instructions) = (to, instructions + u64::from(count));
            let target = &cache.blocks[to as usize];
            sink(Event { kind, time, from, to: target.start, tag: target.tag, instructions });
        }

        self.cues.at = self.cues.queue.len() - cues.len();
        (self.bits, self.time, self.instructions) = (bits, time, instructions);
        index
    }
}
