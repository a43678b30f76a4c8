//! The `flowtrig workflow` subcommands and their text output.

use crate::{
    context::CliContext,
    output::{
        format_change, format_definition, format_fields, format_optional, format_optional_time, format_section,
        format_time,
    },
};
use flowtrig::{
    model::{Result, text},
    operations::definitions::{
        file::DefinitionsFile,
        workflows::{
            ListWorkflows, PublishWorkflows, PublishWorkflowsResponse, RetireWorkflow, ShowWorkflow, WorkflowUsage,
            WorkflowView,
        },
    },
};

#[derive(clap::Subcommand)]
pub enum WorkflowCommand {
    /// Publish the workflows in a file. A new version is created for each workflow whose content changed.
    Publish {
        file: std::path::PathBuf,
    },
    List(ListWorkflows),
    Show(ShowWorkflow),
    Retire(RetireWorkflow),
}

fn format_usage(usage: &WorkflowUsage) -> String {
    let version = usage.version.map_or("latest".into(), |version| version.to_string());
    format!("{} {} is on {}@{version}", usage.kind, usage.name, usage.workflow)
}

fn format_outdated_usage(usage: &WorkflowUsage) -> String {
    let WorkflowUsage { kind, name, workflow, .. } = usage;
    format!("{}; `flowtrig {kind} update {name} --workflow {workflow}` upgrades it", format_usage(usage))
}

fn format_publish_response(response: &PublishWorkflowsResponse) -> Vec<String> {
    let mut lines: Vec<String> = response.changes.iter().map(format_change).collect();
    lines.extend(format_section("Still on older versions", response.behind.iter().map(format_outdated_usage)));
    lines
}

fn format_workflow(workflow: &WorkflowView) -> Vec<String> {
    let mut lines = format_fields([
        ("workflow", format!("{}@{}", workflow.name, workflow.version)),
        ("published", format_time(workflow.published)),
        ("retired", format_optional_time(workflow.retired)),
        ("versions", text::format_list(&workflow.versions)),
    ]);
    lines.extend(format_section("Used by", workflow.used_by.iter().map(format_usage)));
    lines.extend(format_section("Definition", format_definition(&workflow.definition)));
    lines
}

fn format_workflow_row(workflow: &WorkflowView) -> [String; 5] {
    let step_names = workflow.definition.step.iter().filter_map(|step| step.name.as_ref());
    [
        workflow.name.to_string(),
        workflow.version.to_string(),
        format_time(workflow.published),
        text::format_list(step_names),
        format_optional(&workflow.definition.description),
    ]
}

pub async fn execute(cli: &CliContext, command: WorkflowCommand) -> Result<()> {
    match command {
        WorkflowCommand::Publish { file } => {
            let file = DefinitionsFile::read(&file)?;
            let request = PublishWorkflows { workflows: file.definitions.workflow.clone() };
            let client = cli.get_client().await?;
            let response = client.call(request).await.map_err(|error| file.add_error_location(error))?;
            cli.print_response(&response, format_publish_response)
        }
        WorkflowCommand::List(request) => {
            let headings = ["NAME", "VERSION", "PUBLISHED", "STEPS", "DESCRIPTION"];
            cli.fetch_and_print_list(request, headings, format_workflow_row).await
        }
        WorkflowCommand::Show(request) => cli.call_and_print(request, format_workflow).await,
        WorkflowCommand::Retire(request) => {
            cli.call_and_print(request, |change| {
                vec![format!("workflow {}: {}", change.name, format_optional(&change.detail))]
            })
            .await
        }
    }
}
