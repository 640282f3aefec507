// What the user is looking at, as text for a message.

import * as vscode from "vscode";

export function selection(): string {
  const { document, selection } = editor();
  const { start, end } = selection.isEmpty ? document.lineAt(selection.start).range : selection;
  const last = end.character === 0 && end.line > start.line ? end.line : end.line + 1;
  const text = document.getText(new vscode.Range(start, end));
  return `${nameOf(document)}:${start.line + 1}-${last}\n${fenced(text, document.languageId)}`;
}

export function diagnostics(): string {
  const { document } = editor();
  const lines = vscode.languages.getDiagnostics(document.uri).map(({ range: { start }, severity, message }) => {
    const kind = vscode.DiagnosticSeverity[severity].toLowerCase();
    return `${nameOf(document)}:${start.line + 1}:${start.character + 1}: ${kind}: ${message}`;
  });
  if (lines.length === 0) throw new Error(`${nameOf(document)} has no problems.`);
  return fenced(lines.join("\n"), "");
}

function editor(): vscode.TextEditor {
  if (!vscode.window.activeTextEditor) throw new Error("No file is open.");
  return vscode.window.activeTextEditor;
}

function nameOf(document: vscode.TextDocument): string {
  return vscode.workspace.asRelativePath(document.uri, false);
}

/** A code block that nothing in `text` can end. */
function fenced(text: string, language: string): string {
  const longest = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}${language}\n${text.replace(/\n$/, "")}\n${fence}\n`;
}
