//! Reads each method's options from the descriptor.
//!
//! `prost-types` drops extensions, so the few descriptor fields that lead to it are declared here.

use std::collections::HashMap;

use hearth_model::{MachineRole, UserRole};
use prost::Message;

use crate::DESCRIPTOR;
use crate::v1::{self, Caller};

/// What a method's options declare.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Access {
    pub callers: Vec<Caller>,
    /// The least that a user needs. With `None`, no user may call.
    pub role: Option<UserRole>,
    /// These may call it whatever its role.
    pub machine_roles: Vec<MachineRole>,
    pub keeps_to_selector: bool,
    /// Its name in the audit log.
    pub action: String,
}

/// Every method, by its HTTP path: `/hearth.v1.NodeService/ListNodes`.
pub fn declared_access() -> HashMap<String, Access> {
    let set = FileSet::decode(DESCRIPTOR).expect("protoc wrote the descriptor");
    let mut methods = HashMap::new();
    for file in set.files {
        for service in file.services {
            for method in service.methods {
                let path = format!("/{}.{}/{}", file.package, service.name, method.name);
                let options = method.options.unwrap_or_default();
                let role = match options.role() {
                    v1::UserRole::Unspecified => None,
                    v1::UserRole::Viewer => Some(UserRole::Viewer),
                    v1::UserRole::Operator => Some(UserRole::Operator),
                    v1::UserRole::Admin => Some(UserRole::Admin),
                };
                methods.insert(
                    path,
                    Access {
                        callers: options.allow().collect(),
                        role,
                        machine_roles: options
                            .machine_role
                            .iter()
                            .flat_map(|name| name.parse())
                            .collect(),
                        keeps_to_selector: options.keeps_to_selector,
                        action: options.action,
                    },
                );
            }
        }
    }
    methods
}

#[derive(Message)]
struct FileSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(string, tag = "2")]
    package: String,
    #[prost(message, repeated, tag = "6")]
    services: Vec<Service>,
}

#[derive(Message)]
struct Service {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    methods: Vec<Method>,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "4")]
    options: Option<Options>,
}

#[derive(Message)]
struct Options {
    #[prost(enumeration = "Caller", repeated, tag = "57835")]
    allow: Vec<i32>,
    #[prost(enumeration = "v1::UserRole", tag = "57836")]
    role: i32,
    #[prost(string, tag = "57837")]
    action: String,
    #[prost(string, repeated, tag = "57838")]
    machine_role: Vec<String>,
    #[prost(bool, tag = "57839")]
    keeps_to_selector: bool,
}
