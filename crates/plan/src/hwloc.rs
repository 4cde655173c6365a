//! Writes a topology as hwloc 2 XML, so that the ranks need not each discover the machine again.

use crate::cpuset::CpuSet;
use crate::topology::{Holds, Kind, NumaNode, Object, Topology};

impl Topology {
    /// The machine in hwloc's XML format, version 2. It has no I/O devices.
    pub fn hwloc_xml(&self) -> String {
        let mut writer = Writer { topology: self, xml: String::new(), objects: 0 };
        writer.line(r#"<?xml version="1.0" encoding="UTF-8"?>"#);
        writer.line(r#"<!DOCTYPE topology SYSTEM "hwloc2.dtd">"#);
        writer.line(r#"<topology version="2.0">"#);
        writer.object(&self.machine, &mut self.nodes.iter().collect());
        writer.distances();
        writer.line("</topology>");
        writer.xml
    }
}

/// hwloc's built-in parser is no general XML parser: it wants double quotes, and one space between attributes.
struct Writer<'a> {
    topology: &'a Topology,
    xml: String,
    objects: u32,
}

impl Writer<'_> {
    fn line(&mut self, line: &str) {
        self.xml.extend([line, "\n"]);
    }

    fn open(&mut self, name: &str, id: Option<u32>, cpus: &CpuSet, nodes: &CpuSet, more: &str) {
        self.objects += 1;
        let id = id.map_or(String::new(), |id| format!(r#" os_index="{id}""#));
        let (cpus, nodes, index) = (bitmap(cpus), bitmap(nodes), self.objects);
        self.line(&format!(
            "<object type=\"{name}\"{id} cpuset=\"{cpus}\" complete_cpuset=\"{cpus}\" \
             nodeset=\"{nodes}\" complete_nodeset=\"{nodes}\" gp_index=\"{index}\"{more}>"
        ));
    }

    /// Writes `object` and all below it, with those of the `unplaced` nodes that belong there.
    fn object(&mut self, object: &Object, unplaced: &mut Vec<&NumaNode>) {
        let is_root = object.kind == Kind::Machine;
        let near = self.topology.nodes.iter().filter(|node| is_root || object.cpus.overlaps(&node.cpus));
        let nodes: CpuSet = near.map(|node| node.id).collect();
        let (name, more) = self.describe(object.kind, &nodes);
        self.open(&name, object.id, &object.cpus, &nodes, &more);
        // A node hangs from the package or group that has its CPUs, or else from the least that holds them.
        let (here, elsewhere) = unplaced.iter().partition(|node| {
            let holds = |object: &Object| !node.cpus.is_empty() && node.cpus.is_subset(&object.cpus);
            holds(object) && ((!is_root && node.cpus == object.cpus) || !object.children.iter().any(holds))
        });
        *unplaced = elsewhere;
        Vec::into_iter(here).for_each(|node| self.node(node));
        object.children.iter().for_each(|child| self.object(child, unplaced));
        if is_root {
            for node in unplaced.drain(..) {
                self.open("Group", None, &node.cpus, &CpuSet::from_iter([node.id]), MEMORY_GROUP);
                self.node(node);
                self.line("</object>");
            }
        }
        self.line("</object>");
    }

    fn describe(&self, kind: Kind, nodes: &CpuSet) -> (String, String) {
        let (name, more) = match kind {
            Kind::Machine => {
                let (cpus, nodes) = (bitmap(&self.topology.allowed), bitmap(nodes));
                ("Machine", format!(r#" allowed_cpuset="{cpus}" allowed_nodeset="{nodes}""#))
            }
            Kind::Package => ("Package", String::new()),
            Kind::Group => ("Group", MEMORY_GROUP.to_owned()),
            Kind::Core => ("Core", String::new()),
            Kind::Thread => ("PU", String::new()),
            Kind::Cache(cache) => {
                let mark = if cache.holds == Holds::Instructions { "i" } else { "" };
                let more = format!(
                    r#" cache_size="{}" depth="{}" cache_linesize="{}" cache_associativity="{}" cache_type="{}""#,
                    cache.bytes, cache.level, cache.line, cache.ways, cache.holds as u8
                );
                return (format!("L{}{mark}Cache", cache.level), more);
            }
        };
        (name.to_owned(), more)
    }

    fn node(&mut self, node: &NumaNode) {
        let memory = format!(r#" local_memory="{}""#, node.bytes);
        self.open("NUMANode", Some(node.id), &node.cpus, &CpuSet::from_iter([node.id]), &memory);
        self.line("</object>");
    }

    fn distances(&mut self) {
        let nodes = &self.topology.nodes;
        if nodes.len() < 2 || nodes.iter().any(|node| node.distances.len() != nodes.len()) {
            return;
        }
        // Kind 5 is a latency that the operating system reported.
        self.line(&format!(
            r#"<distances2 type="NUMANode" nbobjs="{}" kind="5" indexing="os">"#,
            nodes.len()
        ));
        self.numbers("indexes", nodes.iter().map(|node| node.id));
        nodes.iter().for_each(|node| self.numbers("u64values", node.distances.iter().copied()));
        self.line("</distances2>");
    }

    fn numbers(&mut self, tag: &str, numbers: impl Iterator<Item = u32>) {
        let text: String = numbers.map(|number| format!("{number} ")).collect();
        self.line(&format!(r#"<{tag} length="{}">{text}</{tag}>"#, text.len()));
    }
}

/// How hwloc marks a group that exists only to hold memory.
const MEMORY_GROUP: &str = r#" kind="1001" subkind="0""#;

/// 32-bit words in hexadecimal, the highest first.
fn bitmap(set: &CpuSet) -> String {
    let mut words = vec![0u32; set.iter().last().unwrap_or(0) as usize / 32 + 1];
    set.iter().for_each(|bit| words[bit as usize / 32] |= 1 << (bit % 32));
    words.iter().rev().map(|word| format!("{word:#010x}")).collect::<Vec<_>>().join(",")
}
