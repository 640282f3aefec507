// A tool call: its live output, which folds away once it has gone well.

import type { Call, ToolResult } from "../schema";
import { element } from "./dom";

const LIVE_OUTPUT_CHARS = 4000;
const MAX_OPEN_DIFF_LINES = 40;

export class CallView {
  private readonly summary: HTMLElement;
  private readonly output = element("pre", "");
  readonly root = element("details", "call running");

  constructor(call: Call) {
    this.summary = element("summary", "", element("code", "", titleOf(call)));
    this.root.append(this.summary, this.output);
    this.root.open = true;
  }

  preview(text: string): void {
    this.output.textContent = (this.output.textContent + text).slice(-LIVE_OUTPUT_CHARS);
  }

  finish({ output, diff, exit_code, note }: ToolResult): void {
    // The title names the first file.
    const lines = diff?.trimEnd().split("\n").slice(2).map(diffLine) ?? [];
    this.output.replaceChildren(...(diff ? lines : [output]));
    if (exit_code) this.summary.append(element("span", "exit", `exit ${exit_code}`));
    if (note) this.root.append(element("p", "warning", note));
    this.root.className = `call ${exit_code || (note && exit_code !== 0) ? "failed" : "done"}`;
    this.root.open = Boolean(exit_code || note || (diff && lines.length <= MAX_OPEN_DIFF_LINES));
  }
}

function titleOf({ name, arguments: text }: Call): string {
  try {
    const { command, edits, path } = JSON.parse(text);
    if (name === "shell" && typeof command === "string") return command;
    const paths = (edits ?? [{ path }]).map((edit: { path: string }) => edit.path);
    if (name === "edit" || name === "write") return `${name} ${[...new Set(paths)].join(" ")}`;
  } catch {
    // A model's arguments need not be JSON.
  }
  return `${name} ${text}`;
}

function diffLine(line: string): HTMLElement {
  const kind = /^(--- |\+\+\+ |@@)/.test(line) ? "hunk" : { "+": "added", "-": "removed" }[line.charAt(0)];
  return element("div", kind ?? "", line);
}
