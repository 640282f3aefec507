// Entries and deltas on the page. Entries are added for good; below them is the reply that is being written.

import type { Delta, Entry, EntryOf } from "../protocol";
import { CallView } from "./call";
import { button, describe, element, extension, markdown, splitAtLastBlock } from "./dom";

/** Text that is still coming. Only its last block is rendered again, so a long answer costs what is new in it. */
class Preview {
  private rest = "";
  private readonly last = element("div", "");
  readonly root: HTMLElement;

  constructor(className: string) {
    this.root = element("div", className, this.last);
  }

  add(text: string): void {
    const [settled, rest] = splitAtLastBlock(this.rest + text);
    if (settled) this.last.before(markdown(settled));
    this.rest = rest;
    this.last.replaceChildren(markdown(rest));
  }
}

export class Transcript {
  private readonly entries = element("div", "entries");
  private readonly live = element("div", "live");
  readonly root = element("div", "transcript", this.entries, this.live);
  private readonly previews = new Map<string, Preview>();
  private readonly calls = new Map<string, CallView>();
  /** The messages that the model has not been given yet. */
  private readonly waiting = new Map<string, HTMLElement>();
  private plan?: HTMLElement;

  take(event: Entry | Delta): void {
    if ("seq" in event) {
      if (["reply", "retry", "turn_recovered", "turn_finished"].includes(event.type)) {
        this.previews.clear();
        this.live.replaceChildren();
      }
      this.entries.append(...this.render(event));
    } else if (event.type === "output_delta") {
      this.calls.get(event.call_id)?.preview(event.text);
    } else if (event.type === "text_delta" || event.type === "reasoning_delta") {
      const preview = this.previews.get(event.type) ?? new Preview(event.type === "text_delta" ? "" : "reasoning");
      if (!this.previews.has(event.type)) this.live.append(preview.root);
      this.previews.set(event.type, preview);
      preview.add(event.text);
    }
  }

  private render(entry: Entry): Node[] {
    const remark = (text: string) => [element("p", "remark", text)];
    const warning = (text: string) => [element("p", "warning", text)];
    switch (entry.type) {
      case "turn_queued":
      case "steer_queued": {
        const waiting = message("user waiting", entry.text);
        this.waiting.set(entry.type === "turn_queued" ? `turn ${entry.turn}` : `steer ${entry.seq}`, waiting);
        return [waiting];
      }
      case "turn_started":
      case "steered":
        this.waiting.get(entry.type === "steered" ? `steer ${entry.queued}` : `turn ${entry.turn}`)?.remove();
        return [message("user", entry.text)];
      case "reply":
        return entry.parts.flatMap((part) => this.part(part));
      case "tool_result":
        return this.result(entry);
      case "files_changed":
        return [changes(entry)];
      case "turn_finished": {
        const saved = (entry.files ?? []).flatMap(({ path }) => remark(`Saved ${path}`));
        const ending = entry.status === "cancelled" ? remark("Cancelled") : warning(entry.error ?? entry.status);
        return entry.status === "completed" ? saved : [...saved, ...ending];
      }
      case "denied":
        return warning(`Denied: ${describe(entry).join(" ")}`);
      case "notice":
        return remark(entry.text);
      case "retry":
        return remark(`${entry.reason}; trying again`);
      case "parked":
        return remark(`Waiting: ${entry.reason}`);
      case "turn_recovered":
        return remark("The daemon restarted, and the turn goes on");
      case "compaction":
        return [folded("Compacted", entry.summary)];
      case "undone":
        return remark(`Undid the changes of turn ${entry.undone_turn}`);
      default:
        return [];
    }
  }

  private part(part: EntryOf<"reply">["parts"][number]): Node[] {
    if (part.type === "text") return [markdown(part.text)];
    if (part.type === "reasoning" && part.text) return [folded("Reasoning", part.text)];
    if (part.type !== "call" || part.name === "plan") return [];
    const call = new CallView(part);
    this.calls.set(part.id, call);
    return [call.root];
  }

  private result(result: EntryOf<"tool_result">): Node[] {
    this.calls.get(result.call_id)?.finish(result);
    this.calls.delete(result.call_id);
    if (!result.plan) return [];
    this.plan?.remove();
    this.plan = element("ul", "plan", ...result.plan.map(({ text, status }) => element("li", status ?? "", text)));
    return [this.plan];
  }
}

/** What the user typed stays as it is, except that quoted code is set apart. */
function message(className: string, text?: string | null): HTMLElement {
  const pieces = (text?.trim() ?? "Resume").split(/\n?^(`{3,})\w*\n([\s\S]*?)\n\1$\n?/m);
  const nodes = pieces.map((piece, index) => [piece, "", element("pre", "", piece)][index % 3] ?? "");
  return element("div", className, ...nodes);
}

function folded(title: string, text: string): HTMLElement {
  return element("details", "reasoning", element("summary", "", title), markdown(text));
}

function changes({ turn, paths, count }: EntryOf<"files_changed">): HTMLElement {
  const links = paths.map((path) => button(path, "link", () => extension.postMessage({ type: "diff", turn, path })));
  return element("div", "changes", `Changed ${count} ${count === 1 ? "file" : "files"}`, ...links);
}
