//! Reads each method's `allow` option from the descriptor.
//!
//! `prost-types` drops extensions, so the few descriptor fields that lead to it are declared here.

use std::collections::HashMap;

use prost::Message;

use crate::DESCRIPTOR;
use crate::v1::Caller;

/// Who may call each method, by its HTTP path: `/hearth.v1.NodeService/ListNodes`.
pub fn declared_callers() -> HashMap<String, Vec<Caller>> {
    let set = FileSet::decode(DESCRIPTOR).expect("protoc wrote the descriptor");
    let mut callers = HashMap::new();
    for file in set.files {
        for service in file.services {
            for method in service.methods {
                let path = format!("/{}.{}/{}", file.package, service.name, method.name);
                callers.insert(path, method.options.unwrap_or_default().allow().collect());
            }
        }
    }
    callers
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
}
