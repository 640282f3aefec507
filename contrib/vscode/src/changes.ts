// What a turn changed, in the editor's own diff views.

import * as vscode from "vscode";
import { call } from "./daemon";

export const SCHEME = "agentd";

interface Side {
  conversation: string;
  turn: number;
  path: string;
  side: "before" | "after";
}

export const sides: vscode.TextDocumentContentProvider = {
  async provideTextDocumentContent(uri) {
    const { side, ...file }: Side = JSON.parse(uri.query);
    return (await call("changes/file", file))[side] ?? `(The file ${side} the turn is binary or too large.)`;
  },
};

/** One file, or all. Without a turn, the last that changed something. */
export async function showChanges(conversation: string, wanted?: number, only?: string): Promise<void> {
  const { turn, files } = await call("changes/diff", { conversation, turn: wanted });
  if (!turn) throw new Error("No such changes are on record. They may have been undone.");
  const pair = (path: string) =>
    (["before", "after"] as const).map((side) => {
      const query = JSON.stringify({ conversation, turn, path, side } satisfies Side);
      return vscode.Uri.from({ scheme: SCHEME, path: `/${path}`, query });
    });
  if (only) {
    await vscode.commands.executeCommand("vscode.diff", ...pair(only), `${only} (turn ${turn})`);
  } else {
    const rows = files.map(({ path }) => [vscode.Uri.from({ scheme: SCHEME, path: `/${path}` }), ...pair(path)]);
    await vscode.commands.executeCommand("vscode.changes", `${conversation}, turn ${turn}`, rows);
  }
}
