//! Requests that have an id, and one type of reply each.

use serde::{Deserialize, Serialize};

/// Ties replies to their request. No two requests of one launcher have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A request of the family `Requests`, whose replies travel as `Replies`. [`requests!`](crate::requests) implements it.
pub trait Ask<Requests, Replies>: Into<Requests> {
    /// What it gives if it succeeds.
    type Reply;

    /// The contents of `reply`, unless that is for another kind of request.
    fn unwrap(reply: Replies) -> Option<Self::Reply>;
}

/// Defines a family of requests from lines of the form `Name { field: Type } -> Reply`.
///
/// Each line gives a struct, a variant of the first enum that holds the struct, a variant of the second that holds the
/// reply, and an [`Ask`] that joins them. The derives apply to all of these.
#[macro_export]
macro_rules! requests {
    (
        $(#[doc = $requests_doc:literal])+ enum $Requests:ident;
        $(#[doc = $replies_doc:literal])+ enum $Replies:ident;
        #[$derive:meta]
        $( $(#[doc = $doc:literal])+ $Name:ident $({ $($field:ident: $type:ty),+ $(,)? })? -> $reply:ty; )+
    ) => {
        $(#[doc = $requests_doc])+
        #[$derive]
        pub enum $Requests {
            $( $(#[doc = $doc])+ $Name($Name), )+
        }

        $(#[doc = $replies_doc])+
        #[$derive]
        pub enum $Replies {
            $( #[doc = concat!("To [`", stringify!($Name), "`].")] $Name($reply), )+
        }

        impl $Requests {
            /// The name of its type, for logs.
            pub fn name(&self) -> &'static str {
                match self {
                    $( Self::$Name(_) => stringify!($Name), )+
                }
            }
        }

        $(
            $crate::requests!(@struct $(#[doc = $doc])+ #[$derive] $Name $({ $($field: $type),+ })?);

            impl From<$Name> for $Requests {
                fn from(request: $Name) -> Self {
                    Self::$Name(request)
                }
            }

            impl $crate::Ask<$Requests, $Replies> for $Name {
                type Reply = $reply;

                fn unwrap(reply: $Replies) -> Option<$reply> {
                    if let $Replies::$Name(reply) = reply { Some(reply) } else { None }
                }
            }
        )+
    };
    (@struct $(#[$meta:meta])+ $Name:ident) => {
        $(#[$meta])+
        pub struct $Name;
    };
    (@struct $(#[$meta:meta])+ $Name:ident { $($field:ident: $type:ty),+ }) => {
        $(#[$meta])+
        #[allow(missing_docs, reason = "the request's own comment names its fields")]
        pub struct $Name {
            $( pub $field: $type, )+
        }
    };
}
