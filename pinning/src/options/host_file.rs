//! Hydra's `binding=` in a host file: one host's own value of `-bind-to`.

use super::BindOptions;
use crate::model::{BindRequest, Policy};

/// The policy that `binding=VALUE` stands for under a `-map-by`. `None` if they are not valid.
pub fn host_binding(value: &str, map_by: Option<&str>) -> Option<Policy> {
    let options = BindOptions {
        map_by: map_by.map(String::from),
        ..BindOptions::default()
    };
    // Read as Hydra's variable, the value gets Hydra's order of cores.
    let variable = |name: &str| (name == "HYDRA_BINDING").then(|| value.into());
    let resolved = options
        .resolve(&variable)
        .ok()
        .filter(|_| !value.is_empty());
    Some(resolved?.request.policy)
}

impl BindRequest {
    /// The request on a host that may have a valid `binding=VALUE` in its line of a host file. As in
    /// Hydra, that replaces the binding of every program there, and the job's `-map-by` still holds.
    #[must_use]
    pub fn with_host_binding(mut self, value: Option<&str>) -> Self {
        let own = value.and_then(|value| host_binding(value, self.mapping.as_deref()));
        let Some((value, policy)) = value.zip(own) else {
            return self;
        };
        if policy.lists_cpus() {
            // The list is by local rank of the first world, and holds whichever slots a pool grants.
            if self.spawned_in.is_some() {
                return self;
            }
            self.share = None;
        }
        (self.policy, self.origin) = (policy, Some(format!("binding={value} in the host list")));
        for program in &mut self.programs {
            (program.policy, program.origin) = (self.policy.clone(), self.origin.clone());
        }
        self
    }
}
