import * as vscode from "vscode";
import { SCHEME, showChanges, sides } from "./changes";
import { Chat, VIEW, workingFolder } from "./chat";
import { call } from "./daemon";
import * as quote from "./quote";

export function activate(context: vscode.ExtensionContext): void {
  const chat = new Chat(context);
  const commands: Record<string, () => Promise<unknown>> = {
    async new() {
      await chat.reveal();
      chat.open();
    },
    async open() {
      const name = await chooseConversation();
      if (!name) return;
      await chat.reveal();
      chat.open(name);
    },
    async selection() {
      const text = quote.selection();
      await chat.reveal();
      chat.compose(text);
    },
    async diagnostics() {
      const text = quote.diagnostics();
      await chat.reveal();
      await chat.send(`Fix these problems.\n\n${text}`);
    },
    model: () => chat.reveal().then(() => chat.chooseModel()),
    cancel: () => chat.cancel(),
    diff: () => showChanges(chat.name),
    undo: () => call("changes/undo", { conversation: chat.name }),
  };
  context.subscriptions.push(
    chat,
    vscode.window.registerWebviewViewProvider(VIEW, chat, { webviewOptions: { retainContextWhenHidden: true } }),
    vscode.workspace.registerTextDocumentContentProvider(SCHEME, sides),
    ...Object.entries(commands).map(([name, act]) =>
      vscode.commands.registerCommand(`agentd.${name}`, () => chat.attempt(act)),
    ),
  );
}

/** This folder's come first. */
async function chooseConversation(): Promise<string | undefined> {
  const folder = workingFolder();
  const all = await call("conversation/list", {});
  if (all.length === 0) throw new Error("There are no conversations yet.");
  all.sort((first, second) => Number(second.workspace === folder) - Number(first.workspace === folder));
  const items = all.map(({ name, title, status }) => ({ name, label: title, description: `${name} · ${status}` }));
  return (await vscode.window.showQuickPick(items, { placeHolder: "Conversation", matchOnDescription: true }))?.name;
}
