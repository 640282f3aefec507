// Calling the daemon over its socket.

import { execFile } from "node:child_process";
import { once } from "node:events";
import { createConnection, type Socket } from "node:net";
import { promisify } from "node:util";
import { workspace } from "vscode";
import type { Method, Params, Result } from "./protocol";
import type { Message } from "./schema";

const PROTOCOL = 1;
const MAX_SOCKET_PATH = 103;

let socketPath: string | undefined;

/** The daemon has gone away. What it had acknowledged is safe. */
export class Lost extends Error {
  override message = "The connection to the daemon was lost. `agentctl daemon logs` may say why.";
}

export class Connection {
  private readonly lines: AsyncIterator<string>;

  constructor(private readonly socket: Socket) {
    this.lines = linesOf(socket);
  }

  async call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    this.socket.write(`${JSON.stringify({ jsonrpc: "2.0", id: 1, method, params })}\n`);
    const response = await this.receive<{ result: Result<M>; error?: { message: string } }>();
    if (response.error) throw new Error(response.error.message);
    return response.result;
  }

  async receive<T = Message>(): Promise<T> {
    const line = await this.lines.next().catch(() => undefined);
    if (!line || line.done) throw new Lost();
    return JSON.parse(line.value);
  }

  close(): void {
    this.socket.destroy();
  }
}

/** Calls `use` with a connection, which is closed afterwards. */
export async function connect<T>(mayStart: boolean, use: (connection: Connection) => Promise<T>): Promise<T> {
  let socket = await open();
  if (!socket && (mayStart || !socketPath)) {
    await start();
    socket = await open();
  }
  if (!socket) throw new Lost();
  const connection = new Connection(socket);
  try {
    await connection.call("hello", { protocol: PROTOCOL, interactive: true });
    return await use(connection);
  } finally {
    connection.close();
  }
}

export function call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
  return connect(true, (connection) => connection.call(method, params));
}

/** For the daemon to choose from. */
export function environment(): Record<string, string> {
  return process.env as Record<string, string>;
}

/** Not readline, which also splits at U+2028 and hands on a line that was cut short. */
async function* linesOf(socket: Socket): AsyncGenerator<string> {
  let partial = "";
  for await (const chunk of socket.setEncoding("utf8")) {
    const pieces: string[] = chunk.split("\n");
    pieces[0] = partial + pieces[0];
    partial = pieces.pop() ?? "";
    yield* pieces;
  }
}

async function open(): Promise<Socket | undefined> {
  if (!socketPath) return undefined;
  // An error also ends the lines, which is where it is noticed.
  const socket = createConnection(socketPath).on("error", () => {});
  return once(socket, "connect").then(
    () => socket,
    () => undefined,
  );
}

/** `agentctl` knows where the socket is, and checks whose it is. */
async function start(): Promise<void> {
  await agentctl("daemon", "start");
  const status = await agentctl("daemon", "status", "--json").catch(() => Promise.reject(new Lost()));
  const path: string = JSON.parse(status).socket;
  if (Buffer.byteLength(path) > MAX_SOCKET_PATH) {
    throw new Error(`${path} is too long for a socket: set AGENTD_HOME to a shorter folder.`);
  }
  socketPath = path;
}

async function agentctl(...words: string[]): Promise<string> {
  const program = workspace.getConfiguration("agentd").get("agentctl", "agentctl");
  const { stdout } = await promisify(execFile)(program, words).catch((error) => {
    if (error.code === "ENOENT") throw new Error(`Cannot run \`${program}\`: install agentd, or set agentd.agentctl.`);
    throw error.stderr ? new Error(error.stderr.trim()) : error;
  });
  return stdout;
}
