//! Lends a zip's checksum to a member whose own format has none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crc32fast::Hasher;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_kernels::interrupt;

use crate::Result;
use crate::source::{ByteSource, Span};
use crate::tensor::Record;

const BLOCK: u64 = 512 << 10;

/// A member's bytes. After [`Check::arm`], the first read checks all of them.
struct Checked {
    span: Span,
    check: Arc<Check>,
}

pub struct Check {
    record: Record,
    is_due: AtomicBool,
    /// Lets one thread do the check that several wait for.
    turn: PerProcess<()>,
}

impl Check {
    /// The record's bytes, which are not checked yet, so that opening stays lazy.
    pub fn around(record: Record) -> Result<(Span, Arc<Self>)> {
        let span = record.span()?.clone();
        let check = Arc::new(Self {
            record,
            is_due: AtomicBool::new(false),
            turn: PerProcess::new(),
        });
        let name = span.name().clone();
        let source = Checked {
            span,
            check: check.clone(),
        };
        Ok((Span::new(source, name), check))
    }

    pub fn arm(&self) {
        self.is_due.store(true, Ordering::Release);
    }

    pub fn run_if_due(&self) -> Result<()> {
        let is_due = || self.is_due.load(Ordering::Acquire);
        let turn = is_due().then(|| self.turn.lock());
        if turn.is_none() || !is_due() {
            return Ok(());
        }
        let (span, mut crc) = (self.record.span()?, Hasher::new());
        let mut block = vec![0; span.size().min(BLOCK) as usize];
        for offset in (0..span.size()).step_by(BLOCK as usize) {
            interrupt::check()?;
            block.truncate((span.size() - offset) as usize);
            span.read_at(offset, &mut block)?;
            crc.update(&block);
        }
        self.record.check(crc.finalize())?;
        self.is_due.store(false, Ordering::Release);
        Ok(())
    }
}

impl ByteSource for Checked {
    fn size(&self) -> u64 {
        self.span.size()
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.check.run_if_due()?;
        self.span.read_at(offset, dst)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.span.source().check_unchanged()
    }

    fn is_concurrent(&self) -> bool {
        self.span.source().is_concurrent()
    }

    fn checks_itself(&self) -> bool {
        true
    }
}
