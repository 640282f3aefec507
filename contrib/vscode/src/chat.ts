// The chat view, and the conversation that it shows.

import * as vscode from "vscode";
import { showChanges } from "./changes";
import { Conversation } from "./conversation";
import { call, environment } from "./daemon";
import type { Delta, Entry, FromView, ToView } from "./protocol";

export const VIEW = "agentd.chat";

/** The key under which the conversation outlasts a reload of the window. */
const REMEMBERED = "conversation";
const FRAME_MS = 30;

export class Chat implements vscode.WebviewViewProvider, vscode.Disposable {
  private view?: vscode.WebviewView;
  private conversation?: Conversation;
  private events: (Entry | Delta)[] = [];
  private frame?: NodeJS.Timeout;
  /** The last question that the user was told of. */
  private announced?: Entry;
  private onReady = () => {};
  private ready = new Promise<void>((resolve) => {
    this.onReady = resolve;
  });

  constructor(private readonly context: vscode.ExtensionContext) {}

  resolveWebviewView(view: vscode.WebviewView): void {
    const { webview } = view;
    const folder = vscode.Uri.joinPath(this.context.extensionUri, "dist", "view");
    const address = (file: string) => webview.asWebviewUri(vscode.Uri.joinPath(folder, file));
    webview.options = { enableScripts: true, localResourceRoots: [folder] };
    webview.html = `<!DOCTYPE html><html lang="en"><meta charset="utf-8">
      <meta http-equiv="Content-Security-Policy"
        content="default-src 'none'; style-src ${webview.cspSource}; script-src ${webview.cspSource}">
      <link rel="stylesheet" href="${address("style.css")}"><body><script src="${address("main.js")}"></script>`;
    webview.onDidReceiveMessage((message) => this.attempt(() => this.take(message)));
    view.onDidDispose(() => {
      this.view = undefined;
      this.ready = new Promise((resolve) => {
        this.onReady = resolve;
      });
    });
    this.view = view;
  }

  dispose(): void {
    this.conversation?.close();
  }

  /** Shows an error in the view. A notification would turn a part of its text into a link. */
  async attempt(act: () => unknown): Promise<void> {
    try {
      await act();
    } catch (error) {
      await this.reveal();
      this.post({ type: "error", text: error instanceof Error ? error.message : String(error) });
    }
  }

  async reveal(): Promise<void> {
    await vscode.commands.executeCommand(`${VIEW}.focus`);
    await this.ready;
  }

  get name(): string {
    if (!this.conversation?.name) throw new Error("No conversation is open.");
    return this.conversation.name;
  }

  /** Shows this conversation or, without a name, a new one. */
  open(name?: string): void {
    this.conversation?.close();
    this.events = [];
    this.post({ type: "clear" });
    this.conversation = new Conversation(name, {
      changed: (event) => this.changed(event),
      failed: (error) => {
        this.open();
        this.attempt(() => Promise.reject(error));
      },
    });
    this.remember();
  }

  /** Adds to the message that is being written. */
  compose(text: string): void {
    this.post({ type: "compose", text });
  }

  /** A message that cannot be sent is kept. */
  async send(text: string): Promise<void> {
    await this.conversation?.send(text, workingFolder()).catch((error) => {
      this.compose(text);
      throw error;
    });
    this.remember();
  }

  async cancel(): Promise<void> {
    await call("turn/cancel", { conversation: this.name });
  }

  async chooseModel(): Promise<void> {
    const { models, problems } = await call("model/list", { env: environment() });
    if (models.length === 0) throw new Error(problems.join("\n") || "No provider lists a model: run `agentctl login`.");
    const names = models.map(({ provider, name }) => `${provider}/${name}`);
    const model = await vscode.window.showQuickPick(names, { placeHolder: "The model, from the next turn on" });
    if (model && this.conversation) this.conversation.chosenModel = model;
    this.changed();
  }

  private async take(message: FromView): Promise<unknown> {
    switch (message.type) {
      // A page starts empty, also after it was moved.
      case "ready":
        this.open(this.context.workspaceState.get(REMEMBERED));
        return this.onReady();
      case "send":
        return this.send(message.text);
      case "cancel":
        return this.cancel();
      case "model":
        return this.chooseModel();
      case "answer":
        return call("approval/answer", { conversation: this.name, request: message.request, answer: message.answer });
      case "diff":
        return showChanges(this.name, message.turn, message.path);
    }
  }

  private remember(): void {
    this.context.workspaceState.update(REMEMBERED, this.conversation?.name);
    this.changed();
  }

  private changed(event?: Entry | Delta): void {
    if (event) this.events.push(event);
    this.frame ??= setTimeout(() => this.draw(), FRAME_MS);
  }

  private draw(): void {
    this.frame = undefined;
    if (!this.conversation) return;
    const { state } = this.conversation;
    this.post({ type: "update", events: this.events.splice(0), state });
    if (state.question && state.question !== this.announced && !this.view?.visible) {
      vscode.window.showWarningMessage("agentd needs an approval.", "Show").then((show) => show && this.reveal());
    }
    this.announced = state.question;
  }

  private post(message: ToView): void {
    this.view?.webview.postMessage(message);
  }
}

/** The folder of the file that is being edited, or else the first. */
export function workingFolder(): string | undefined {
  const file = vscode.window.activeTextEditor?.document.uri;
  return ((file && vscode.workspace.getWorkspaceFolder(file)) ?? vscode.workspace.workspaceFolders?.[0])?.uri.fsPath;
}
