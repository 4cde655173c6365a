//! Eventfds, timerfds and signalfds: descriptions whose whole state is a few numbers.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_gettime,
    timerfd_settime,
};
use serde::{Deserialize, Serialize};
use sys::event::{set_timer_ticks, signal_descriptor};

use super::description::Description;
use crate::error::{Error, Result};

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Counter { count: u64, semaphore: bool },
    Timer { clock: u64, left: Duration, interval: Duration, ticks: u64 },
    Signals { mask: u64 },
}

impl Event {
    /// `kind` is the kernel's name for the anonymous inode. Other kinds than these three are refused.
    pub fn capture(description: &Description, kind: &str) -> Result<Self> {
        match kind {
            "[eventfd]" => {
                let info = description.info()?;
                // Kernels before 6.5 do not tell, and semaphores are rare.
                let semaphore = info.number("eventfd-semaphore", 10).is_ok_and(|flag| flag != 0);
                Ok(Self::Counter { count: info.number("eventfd-count", 16)?, semaphore })
            }
            "[timerfd]" => {
                // First, since asking brings the count of a periodic timer up to date.
                let setting = timerfd_gettime(description)?;
                let info = description.info()?;
                Ok(Self::Timer {
                    clock: info.number("clockid", 10)?,
                    left: setting.it_value.try_into().map_err(Error::failed)?,
                    interval: setting.it_interval.try_into().map_err(Error::failed)?,
                    ticks: info.number("ticks", 10)?,
                })
            }
            "[signalfd]" => Ok(Self::Signals { mask: description.info()?.number("sigmask", 16)? }),
            _ => Err(description.refused_as_unknown()),
        }
    }

    pub fn restore(&self) -> Result<OwnedFd> {
        match *self {
            Self::Counter { count, semaphore } => {
                let mode = if semaphore { EventfdFlags::SEMAPHORE } else { EventfdFlags::empty() };
                let counter = eventfd(0, EventfdFlags::CLOEXEC | mode)?;
                rustix::io::write(&counter, &count.to_ne_bytes())?;
                Ok(counter)
            }
            Self::Timer { clock, left, interval, ticks } => {
                let clock = match clock as libc::clockid_t {
                    libc::CLOCK_MONOTONIC => TimerfdClockId::Monotonic,
                    libc::CLOCK_BOOTTIME | libc::CLOCK_BOOTTIME_ALARM => TimerfdClockId::Boottime,
                    _ => TimerfdClockId::Realtime,
                };
                let timer = timerfd_create(clock, TimerfdFlags::CLOEXEC)?;
                let setting = Itimerspec {
                    it_value: left.try_into().map_err(Error::failed)?,
                    it_interval: interval.try_into().map_err(Error::failed)?,
                };
                timerfd_settime(&timer, TimerfdTimerFlags::empty(), &setting)?;
                if ticks > 0 {
                    set_timer_ticks(timer.as_fd(), ticks)?;
                }
                Ok(timer)
            }
            Self::Signals { mask } => Ok(signal_descriptor(mask)?),
        }
    }
}
