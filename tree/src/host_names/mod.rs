//! Host names: comparing them, recognising this machine's, and folding them into ranges.
//!
//! Nothing here asks a name server.

mod matching;
mod range;
mod this_host;

pub use self::matching::{NameIndex, key, look_alike};
pub use self::range::{Span, fold};
pub use self::this_host::{LOCALHOST, ThisHost, own_addresses, own_name};

/// The binding `request` as it applies to the host called `name`.
pub fn request_on(
    request: &rankrun_pinning::BindRequest,
    name: &str,
) -> rankrun_pinning::BindRequest {
    request.on_host(|listed| NameIndex::new(listed.iter().copied()).find(name))
}

#[cfg(test)]
mod tests {
    use rankrun_pinning::{BindRequest, GpuRequest};

    #[test]
    fn an_ambiguous_short_name_gets_no_other_hosts_gpus() {
        let request = BindRequest {
            gpus: Some(GpuRequest {
                file: "a.one-gpu0\na.two-gpu1\nb.one-gpu2".parse().ok(),
                ..GpuRequest::default()
            }),
            ..BindRequest::default()
        };
        let granted = |name| super::request_on(&request, name).gpus?.granted;
        assert_eq!(
            ["a", "A.two", "b"].map(granted),
            [vec![], vec![1], vec![2]].map(Some)
        );
    }
}
