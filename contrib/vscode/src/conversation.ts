// One conversation, followed through any restart of the daemon.

import { randomBytes, randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import { type Connection, call, connect, environment, Lost } from "./daemon";
import type { Delta, Entry, Params, Question, State } from "./protocol";

const RECONNECT_PAUSE_MS = 250;

/** A question outlives a restart of the editor or the daemon by this long. */
const APPROVAL_WAIT_SECS = 10;

export interface Listener {
  /** Without an event, only the state has changed. */
  changed(event?: Entry | Delta): void;
  /** No more events follow. */
  failed(error: unknown): void;
}

export class Conversation {
  /** For the next turn. */
  chosenModel?: string;
  private started?: { turn: number; model: string };
  private readonly finished = new Set<number>();
  private questions: Question[] = [];
  /** Our unfinished ones, by turn. */
  private readonly submits = new Map<number, Params<"turn/submit">>();
  /** Chosen here, so that two quick messages make one conversation. */
  private readonly freshName = `vscode-${randomBytes(6).toString("hex")}`;
  private seen = 0;
  private connection?: Connection;
  private isConnected = true;
  private isClosed = false;

  /** A new conversation gets its name with its first message. */
  constructor(
    public name: string | undefined,
    private readonly listener: Listener,
  ) {
    if (name) this.follow(name);
  }

  get state(): State {
    return {
      name: this.name,
      model: this.chosenModel ?? this.started?.model,
      isRunning: this.started !== undefined && !this.finished.has(this.started.turn),
      isConnected: this.isConnected,
      question: this.questions[0],
    };
  }

  /** Only stops following: a running turn goes on. */
  close(): void {
    this.isClosed = true;
    this.connection?.close();
  }

  /** Steers the running turn, or else starts one. Returns once the daemon has the text on disk. */
  async send(text: string, cwd: string | undefined): Promise<void> {
    const conversation = this.name;
    if (conversation && this.state.isRunning && (await call("turn/steer", { conversation, text }).catch(() => {})))
      return;
    const submit: Params<"turn/submit"> = {
      key: randomUUID(),
      target: { named: conversation ?? this.freshName },
      text,
      model: this.chosenModel,
      cwd,
      env: environment(),
      umask: process.umask(),
      permits: { wait_secs: APPROVAL_WAIT_SECS },
    };
    // The key makes a second try safe.
    const receipt = await call("turn/submit", submit).catch((error) =>
      error instanceof Lost ? call("turn/submit", submit) : Promise.reject(error),
    );
    this.chosenModel = undefined;
    if (!this.finished.has(receipt.turn)) this.submits.set(receipt.turn, submit);
    if (!this.name) {
      this.name = receipt.conversation;
      this.follow(this.name);
    }
  }

  private async follow(name: string): Promise<void> {
    while (!this.isClosed) {
      // An idle editor leaves a stopped daemon stopped.
      const hasWork = this.state.isRunning || this.submits.size > 0;
      const error = await connect(hasWork, (connection) => this.takeEvents(name, connection)).catch((error) => error);
      if (this.isClosed) return;
      if (!(error instanceof Lost)) return this.listener.failed(error);
      this.isConnected = false;
      this.listener.changed();
      await setTimeout(RECONNECT_PAUSE_MS);
    }
  }

  private async takeEvents(conversation: string, connection: Connection): Promise<void> {
    this.connection = connection;
    // A new daemon needs their variables again.
    for (const submit of this.isConnected ? [] : this.submits.values()) await connection.call("turn/submit", submit);
    await connection.call("conversation/follow", { conversation, from: this.seen + 1 });
    this.isConnected = true;
    this.listener.changed();
    while (!this.isClosed) {
      const { method, params } = await connection.receive();
      if (this.isClosed || !params) continue;
      if (method === "closed") throw new Error(params.message);
      if (method === "entry") this.takeEntry(params);
      if (method === "entry" || method === "delta") this.listener.changed(params);
    }
  }

  private takeEntry(entry: Entry): void {
    this.seen = entry.seq;
    if (entry.type === "turn_started") this.started = entry;
    if (entry.type === "approval_requested") this.questions.push(entry);
    if (entry.type === "approval_answered") this.questions = this.questions.filter(({ seq }) => seq !== entry.request);
    if (entry.type === "turn_finished" || entry.type === "turn_recovered") {
      this.questions = this.questions.filter(({ turn }) => turn !== entry.turn);
    }
    if (entry.type === "turn_finished") {
      this.finished.add(entry.turn);
      this.submits.delete(entry.turn);
    }
  }
}
