//! The stored forms of a job's description and options, and their conversions from and to the live ones.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use plan::{Pinning, Placement, Rank};
use serde::{Deserialize, Serialize};

type Variables = Vec<(OsString, OsString)>;

/// Defines a stored type with the members of a live one, and converts both ways. It names every member, so a live type
/// that gains one no longer compiles. `each` converts what is in an `Option` or a `Vec`.
macro_rules! stored {
    (struct $Name:ident = $Live:path { $($(#[$serde:meta])? $field:ident: $type:ty $(as $how:ident)?),+ $(,)? } $(unsaved $($unsaved:ident),+)?) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub(super) struct $Name {
            $($(#[$serde])? pub $field: $type),+
        }

        impl From<$Live> for $Name {
            fn from(live: $Live) -> Self {
                Self { $($field: stored!(@convert live.$field $(, $how)?)),+ }
            }
        }

        impl From<$Name> for $Live {
            fn from(stored: $Name) -> Self {
                Self { $($field: stored!(@convert stored.$field $(, $how)?),)+ $($($unsaved: Default::default()),+)? }
            }
        }
    };
    (enum $Name:ident = $Live:path { $($Variant:ident $(($value:ident: $type:ty))?),+ }) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub(super) enum $Name {
            $($Variant $(($type))?),+
        }

        impl From<$Live> for $Name {
            fn from(live: $Live) -> Self {
                use $Live as Live;
                match live {
                    $(Live::$Variant $(($value))? => Self::$Variant $(($value))?),+
                }
            }
        }

        impl From<$Name> for $Live {
            fn from(stored: $Name) -> Self {
                match stored {
                    $($Name::$Variant $(($value))? => Self::$Variant $(($value))?),+
                }
            }
        }
    };
    (@convert $value:expr) => { $value.into() };
    (@convert $value:expr, each) => { Each::each($value) };
}

trait Each<Converted> {
    fn each(self) -> Converted;
}

impl<A: Into<B>, B> Each<Option<B>> for Option<A> {
    fn each(self) -> Option<B> {
        self.map(Into::into)
    }
}

impl<A: Into<B>, B> Each<Vec<B>> for Vec<A> {
    fn each(self) -> Vec<B> {
        self.into_iter().map(Into::into).collect()
    }
}

stored!(struct Job = proto::JobSpec {
    id: String,
    name: String,
    placement: Placement,
    programs: Vec<Program> as each,
    environment: Variables,
    umask: u32,
    terminals: [Option<(u16, u16)>; 2],
    elastic: Option<Elastic> as each,
    mode: Option<Mode> as each,
    #[serde(default)]
    is_script: bool,
});
stored!(struct Program = proto::Program {
    path: OsString,
    arguments: Vec<OsString>,
    environment: Variables,
    directory: OsString,
});
stored!(struct Elastic = proto::Elastic { logs: Option<OsString> as each, is_virtual: bool });
stored!(enum Mode = proto::CheckpointMode { Image, App });

stored!(struct Settings = proto::Settings {
    binding: Binding,
    #[serde(default)]
    pinning: Option<Pinning>,
    #[serde(default)]
    merges_output: bool,
    gpus_per_rank: Option<u32>,
    readers: Readers,
    fence: Fence,
    tune: bool,
    ship: bool,
    ssh: Option<Vec<String>>,
    network: Option<Network> as each,
    ports: Option<RangeInclusive<u16>>,
    fanout: u32,
    start_timeout: Option<Duration>,
    host_timeout: Duration,
    keep_going: bool,
    verbose: bool,
} unsaved near_gpu, fabric, shows_bindings);
stored!(struct Binding = plan::Binding { map_by: MapBy, bind_to: BindTo, cpus_per_rank: Option<u32> });
stored!(enum MapBy = plan::MapBy { Slot, Node, Cycle, Socket, Numa });
stored!(enum BindTo = plan::BindTo { None, Core, Socket, Numa });
stored!(enum Readers = proto::Readers { Nobody, One(rank: Rank), All });
stored!(enum Fence = overlay::FenceAlgorithm { Auto, Tree, Ring, Bruck });
stored!(enum Network = proto::Network { Subnet(subnet: IpNet), Interface(name: String) });

stored!(struct Limits = proto::Limits { timeout: Option<Duration>, grace: Duration, hang_timeout: Option<Duration> });
stored!(struct Policy = proto::CheckpointPolicy {
    directory: Option<OsString> as each,
    resume: bool,
    timeout: Option<Duration>,
    every: Option<Period> as each,
    signal: Option<i32>,
    margin: Option<Duration>,
    keep: usize,
    compress: bool,
    max_restarts: u32,
    spares: Vec<Host> as each,
    no_rollback: Vec<OsString> as each,
} unsaved overwrites);
stored!(enum Period = proto::Period { Fixed(interval: Duration), Share(share: f64) });
stored!(struct Host = plan::Host { name: String, user: Option<String>, slots: u32 });
stored!(struct Cost = proto::Cost { pause: Duration, interference: Duration, duration: Duration });

stored!(struct Presentation = proto::Presentation {
    label: Option<String>,
    logs: Option<Logs> as each,
    output: Option<OsString> as each,
    #[serde(default)]
    file_names: Option<FileNames> as each,
    #[serde(default)]
    timestamp: Option<String>,
} unsaved filters, has_summary);
stored!(struct FileNames = proto::FileNames { patterns: [Option<String>; 2], is_shown: bool });
stored!(struct Logs = proto::Logs { role: String, redirects: Vec<u8>, tee: Vec<u8>, shown: Option<Vec<u32>> });
stored!(struct Script = proto::Script { path: OsString, hash: [u8; 32] });
