// Building the page. Text becomes markup only in `markdown`.

import MarkdownIt from "markdown-it";
import type { FromView } from "../protocol";
import type { Subject } from "../schema";

declare function acquireVsCodeApi(): { postMessage(message: FromView): void };

export const extension = acquireVsCodeApi();

// HTML stays text, and so do images, whose addresses could carry data away.
const parser = new MarkdownIt({ html: false }).disable("image");
parser.validateLink = (address) => /^https?:\/\//i.test(address);

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function button(label: string, className: string, onclick: () => void): HTMLButtonElement {
  return Object.assign(element("button", className, label), { onclick });
}

export function markdown(text: string, className = ""): HTMLElement {
  return Object.assign(element("div", `markdown ${className}`), { innerHTML: parser.render(text) });
}

/** The blocks of `text` that nothing further can change, and the rest. */
export function splitAtLastBlock(text: string): [string, string] {
  const start = parser.parse(text, {}).findLast((token) => token.level === 0 && token.map)?.map?.[0] ?? 0;
  const lines = text.split("\n");
  return [lines.slice(0, start).join("\n"), lines.slice(start).join("\n")];
}

/** What is to be done, and to what. */
export function describe(subject: Subject): [string, string] {
  switch (subject.kind) {
    case "host":
      return ["connect to", subject.host];
    case "git":
      return ["write to the git repository", ""];
    case "outside_sandbox":
      return ["run outside the sandbox", subject.command];
    case "tool":
      return [`call a tool of the MCP server ${subject.server}`, subject.tool];
  }
}
