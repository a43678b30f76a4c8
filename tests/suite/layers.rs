//! Enforces the import rules that `docs/architecture.md` states.

use regex::Regex;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::LazyLock,
};
use syn::visit::{self, Visit};

/// The directories of `src/`. Each may import only those before it. `cmd/` is a separate crate and may import all.
const LAYERS: [&str; 14] = [
    "model",
    "compile",
    "store",
    "engine",
    "providers",
    "services",
    "runner",
    "outbound",
    "ingest",
    "operations",
    "simulator",
    "workers",
    "daemon",
    "server",
];
/// The layers that must not use the command line, HTTP, processes or the wall clock.
const CORE_LAYERS: [&str; 4] = ["model", "compile", "store", "engine"];
const FORBIDDEN_IN_CORE_PATTERN: &str = r"\b(clap|reqwest|axum|hyper)::|process::Command|Timestamp::now|SystemTime";

/// The directories whose files must not import each other in a cycle.
const ACYCLIC_DIRECTORIES: [&str; 8] = [
    "src/services/",
    "src/outbound/",
    "src/ingest/",
    "src/operations/",
    "src/simulator/",
    "src/workers/",
    "src/daemon/",
    "cmd/",
];
/// The engine's only cycle: ending a step or a run releases a hold, which starts a run, which can move a card and so
/// admit another event.
const ENGINE_CYCLE: [&str; 8] = [
    "src/engine/admission/decision.rs",
    "src/engine/admission/guards/debounce.rs",
    "src/engine/admission/holds.rs",
    "src/engine/admission/pipeline.rs",
    "src/engine/admission/signals.rs",
    "src/engine/admission/start.rs",
    "src/engine/board/moves.rs",
    "src/engine/runs/steps.rs",
];

const LIBRARY_CRATE: &str = "flowtrig";
const BINARY_CRATE: &str = "cmd";

static SOURCE_TREE: LazyLock<SourceTree> = LazyLock::new(SourceTree::load);

/// Maps each node to the nodes that it imports.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// A leaf of a `use` tree, or a path in an expression, a type or a macro call.
#[derive(Default)]
struct Reference {
    segments: Vec<String>,
    /// The name that a `use` declaration binds.
    bound_name: Option<String>,
    is_reexport: bool,
    is_glob: bool,
}

struct SourceFile {
    /// Relative to the repository root.
    path: String,
    /// The module path, starting with the crate's name.
    module: Vec<String>,
    text: String,
    references: Vec<Reference>,
}

impl SourceFile {
    /// Returns `None` for `src/lib.rs` and for `cmd/`.
    fn layer(&self) -> Option<&str> {
        match self.module.as_slice() {
            [crate_name, layer, ..] if crate_name == LIBRARY_CRATE => Some(layer),
            _ => None,
        }
    }

    fn find_binding(&self, name: &str) -> Option<&Reference> {
        self.references.iter().find(|reference| reference.bound_name.as_deref() == Some(name))
    }
}

#[derive(Default)]
struct ReferenceCollector {
    references: Vec<Reference>,
    /// The number of enclosing `mod name { … }` blocks.
    inline_module_depth: usize,
}

impl ReferenceCollector {
    /// Adds `reference`, with a leading `super` made relative to the file instead of the inline module.
    fn add_reference(&mut self, mut reference: Reference) {
        let super_count = reference.segments.iter().take_while(|segment| *segment == "super").count();
        reference.segments.drain(..super_count.min(self.inline_module_depth));
        self.references.push(reference);
    }

    fn add_use_tree(&mut self, tree: &syn::UseTree, mut segments: Vec<String>, is_reexport: bool) {
        let (name, alias) = match tree {
            syn::UseTree::Path(path) => {
                segments.push(path.ident.to_string());
                return self.add_use_tree(&path.tree, segments, is_reexport);
            }
            syn::UseTree::Group(group) => {
                for subtree in &group.items {
                    self.add_use_tree(subtree, segments.clone(), is_reexport);
                }
                return;
            }
            syn::UseTree::Glob(_) => {
                return self.add_reference(Reference { segments, bound_name: None, is_reexport, is_glob: true });
            }
            syn::UseTree::Name(leaf) => (&leaf.ident, None),
            syn::UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            segments.push(name.to_string());
        }
        let bound_name = alias.or_else(|| segments.last().cloned());
        self.add_reference(Reference { segments, bound_name, is_reexport, is_glob: false });
    }
}

impl Visit<'_> for ReferenceCollector {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_reexport = !matches!(item.vis, syn::Visibility::Inherited);
        self.add_use_tree(&item.tree, Vec::new(), is_reexport);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.inline_module_depth += 1;
        visit::visit_item_mod(self, item);
        self.inline_module_depth -= 1;
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single segment is a local name, or the argument of `pub(super)`.
        if path.segments.len() > 1 {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
            self.add_reference(Reference { segments, ..Reference::default() });
        }
        visit::visit_path(self, path);
    }

    /// syn does not parse macro arguments, so their paths are extracted from the token text.
    fn visit_macro(&mut self, macro_call: &syn::Macro) {
        static PATH_PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+( ?:: ?\w+)+").unwrap());
        for path_match in PATH_PATTERN.find_iter(&macro_call.tokens.to_string()) {
            let segments = path_match.as_str().split("::").map(|segment| segment.trim().to_owned()).collect();
            self.add_reference(Reference { segments, ..Reference::default() });
        }
        visit::visit_macro(self, macro_call);
    }
}

/// The files of the library and the binary, except `tests.rs` files, keyed by module path.
struct SourceTree {
    files: BTreeMap<Vec<String>, SourceFile>,
}

impl SourceTree {
    fn load() -> Self {
        let mut tree = Self { files: BTreeMap::new() };
        tree.load_directory("src", &[LIBRARY_CRATE.to_owned()]);
        tree.load_directory("cmd/flowtrig", &[BINARY_CRATE.to_owned()]);
        tree
    }

    fn load_directory(&mut self, directory: &str, parent_module: &[String]) {
        for entry in fs::read_dir(get_repository_root().join(directory)).unwrap() {
            let entry = entry.unwrap();
            let file_name = entry.file_name().into_string().unwrap();
            let path = format!("{directory}/{file_name}");
            let mut module = parent_module.to_vec();
            if entry.path().is_dir() {
                module.push(file_name);
                self.load_directory(&path, &module);
                continue;
            }
            match file_name.strip_suffix(".rs") {
                None | Some("tests") => continue,
                Some("mod" | "lib" | "main") => {}
                Some(module_name) => module.push(module_name.to_owned()),
            }

            let text = fs::read_to_string(entry.path()).unwrap();
            let syntax_tree = syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {path}: {error}"));
            let mut collector = ReferenceCollector::default();
            collector.visit_file(&syntax_tree);
            self.files.insert(module.clone(), SourceFile { path, module, text, references: collector.references });
        }
    }

    fn find_child_module(&self, parent: &SourceFile, name: &str) -> Option<&SourceFile> {
        let mut module = parent.module.clone();
        module.push(name.to_owned());
        self.files.get(&module)
    }

    /// Returns the file that defines what `segments` names in `origin`, or `None` for an item of another crate.
    fn resolve_path<'a>(&'a self, origin: &'a SourceFile, segments: &[String]) -> Option<&'a SourceFile> {
        let mut file = origin;
        for (index, segment) in segments.iter().enumerate() {
            file = match segment.as_str() {
                "crate" => &self.files[&origin.module[..1]],
                LIBRARY_CRATE => &self.files[&[LIBRARY_CRATE.to_owned()][..]],
                "self" => file,
                "super" => &self.files[&file.module[..file.module.len() - 1]],
                name => match (self.find_child_module(file, name), file.find_binding(name)) {
                    (Some(child), _) => child,
                    // `use name::{self, …}` binds an external crate's own name.
                    (None, Some(binding)) if binding.segments[0] != name => {
                        return self.resolve_path(file, &[&binding.segments, &segments[index + 1..]].concat());
                    }
                    (None, _) if index == 0 => return None,
                    (None, _) => break,
                },
            };
        }
        Some(file)
    }

    /// Lists the other files that `file` refers to. A module's re-export of its own children does not count.
    fn list_imported_files<'a>(&'a self, file: &'a SourceFile) -> Vec<&'a SourceFile> {
        let mut imported_files = Vec::new();
        for reference in &file.references {
            let Some(target) = self.resolve_path(file, &reference.segments) else { continue };
            let is_child_reexport = reference.is_reexport && target.module.starts_with(&file.module);
            if target.path != file.path && !is_child_reexport {
                imported_files.push(target);
            }
        }
        imported_files
    }

    /// Builds the graph of the imports within `directory`. `get_node_name` maps each file to its node.
    fn build_import_graph(&self, directory: &str, get_node_name: fn(&SourceFile) -> String) -> ImportGraph {
        let mut graph = ImportGraph::new();
        for file in self.files.values().filter(|file| file.path.starts_with(directory)) {
            let node = get_node_name(file);
            let imported_nodes = graph.entry(node.clone()).or_default();
            for target in self.list_imported_files(file) {
                if target.path.starts_with(directory) && get_node_name(target) != node {
                    imported_nodes.insert(get_node_name(target));
                }
            }
        }
        graph
    }
}

fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn get_layer_index(layer: &str) -> usize {
    LAYERS.iter().position(|name| *name == layer).unwrap_or_else(|| panic!("src/{layer} is not in LAYERS"))
}

fn list_reachable_nodes<'a>(graph: &'a ImportGraph, start_node: &'a str) -> BTreeSet<&'a str> {
    let mut reachable_nodes = BTreeSet::new();
    let mut pending_nodes = vec![start_node];
    while let Some(node) = pending_nodes.pop() {
        for imported_node in &graph[node] {
            if reachable_nodes.insert(imported_node.as_str()) {
                pending_nodes.push(imported_node);
            }
        }
    }
    reachable_nodes
}

/// Lists, in sorted order, the nodes that are part of a cycle.
fn list_cyclic_nodes(graph: &ImportGraph) -> Vec<&str> {
    graph.keys().map(String::as_str).filter(|node| list_reachable_nodes(graph, node).contains(node)).collect()
}

#[test]
fn every_source_directory_is_a_layer() {
    let mut entry_names = BTreeSet::new();
    for entry in fs::read_dir(get_repository_root().join("src")).unwrap() {
        entry_names.insert(entry.unwrap().file_name().into_string().unwrap());
    }
    assert!(entry_names.remove("lib.rs"));
    assert_eq!(entry_names, BTreeSet::from(LAYERS.map(String::from)));
}

#[test]
fn layers_import_only_lower_layers() {
    let mut violations = BTreeSet::new();
    for file in SOURCE_TREE.files.values() {
        let Some(layer) = file.layer() else { continue };
        for target in SOURCE_TREE.list_imported_files(file) {
            if target.layer().is_some_and(|target_layer| get_layer_index(target_layer) > get_layer_index(layer)) {
                violations.insert(format!("{} imports {}", file.path, target.path));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn core_layers_use_no_cli_http_process_or_wall_clock() {
    let forbidden_pattern = Regex::new(FORBIDDEN_IN_CORE_PATTERN).unwrap();
    for file in SOURCE_TREE.files.values() {
        if file.layer().is_some_and(|layer| CORE_LAYERS.contains(&layer)) {
            let forbidden_text = forbidden_pattern.find(&file.text).map(|text_match| text_match.as_str());
            assert_eq!(forbidden_text, None, "{}", file.path);
        }
    }
}

#[test]
fn only_store_uses_rusqlite() {
    for file in SOURCE_TREE.files.values() {
        assert!(file.layer() == Some("store") || !file.text.contains("rusqlite"), "{} uses rusqlite", file.path);
    }
}

#[test]
fn model_is_not_imported_with_a_glob() {
    for file in SOURCE_TREE.files.values().filter(|file| file.layer() != Some("model")) {
        for reference in file.references.iter().filter(|reference| reference.is_glob) {
            let imports_enum_variants =
                reference.segments.last().is_some_and(|name| name.starts_with(char::is_uppercase));
            if imports_enum_variants {
                continue;
            }
            let target_layer = SOURCE_TREE.resolve_path(file, &reference.segments).and_then(SourceFile::layer);
            assert_ne!(target_layer, Some("model"), "{} imports {}::*", file.path, reference.segments.join("::"));
        }
    }
}

#[test]
fn acyclic_directories_have_no_import_cycle() {
    for directory in ACYCLIC_DIRECTORIES {
        let graph = SOURCE_TREE.build_import_graph(directory, |file| file.path.clone());
        let cyclic_files = list_cyclic_nodes(&graph);
        assert!(cyclic_files.is_empty(), "import cycle in {directory}: {cyclic_files:#?}");
    }
}

#[test]
fn operation_subdirectories_have_no_import_cycle() {
    let get_submodule_name = |file: &SourceFile| file.module.get(2).cloned().unwrap_or_default();
    let graph = SOURCE_TREE.build_import_graph("src/operations/", get_submodule_name);
    let cyclic_modules = list_cyclic_nodes(&graph);
    assert!(cyclic_modules.is_empty(), "import cycle in src/operations/: {cyclic_modules:#?}");
}

#[test]
fn engine_has_only_the_listed_import_cycle() {
    let graph = SOURCE_TREE.build_import_graph("src/engine/", |file| file.path.clone());
    assert_eq!(list_cyclic_nodes(&graph), ENGINE_CYCLE);
}

#[test]
fn paths_in_architecture_document_exist() {
    let document = fs::read_to_string(get_repository_root().join("docs/architecture.md")).unwrap();
    // Matches code spans that contain a relative path, or the name of a Rust or SQL file.
    let path_pattern = Regex::new(r"`([\w.]+/[\w./]*|\w+\.(?:rs|sql))`").unwrap();
    let paths: BTreeSet<&str> =
        path_pattern.captures_iter(&document).map(|captures| captures.extract::<1>().1[0]).collect();

    for path in &paths {
        assert!(get_repository_root().join(path).exists(), "docs/architecture.md names {path}, which does not exist");
    }
    for layer in LAYERS {
        assert!(
            paths.contains(format!("src/{layer}/").as_str()),
            "docs/architecture.md does not describe src/{layer}/"
        );
    }
}
