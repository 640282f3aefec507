// The daemon's types, from `schema.d.ts`, which `npm run check` generates. Then what the view and the extension say.

import type { Answer, Delta, Entry, Message } from "./schema";

export type { Answer, Delta, Entry };
export type Method = Message["method"];
export type Params<M extends Method> = NonNullable<Extract<Message, { method: M }>["params"]>;
export type Result<M extends Method> = Extract<Message, { method: M }> extends { result?: infer R } ? R : never;
export type EntryOf<T extends Entry["type"]> = Extract<Entry, { type: T }>;
export type Question = EntryOf<"approval_requested">;

export interface State {
  name?: string;
  model?: string;
  isRunning: boolean;
  isConnected: boolean;
  question?: Question;
}

export type ToView =
  | { type: "clear" }
  | { type: "update"; events: (Entry | Delta)[]; state: State }
  | { type: "compose"; text: string }
  | { type: "error"; text: string };

export type FromView =
  | { type: "ready" | "cancel" | "model" }
  | { type: "send"; text: string }
  | { type: "answer"; request: number; answer: Answer }
  | { type: "diff"; turn: number; path: string };
