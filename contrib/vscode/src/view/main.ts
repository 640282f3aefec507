// The chat's page: the transcript, a question if there is one, and the message that is being written.

import type { Answer, Question, State, ToView } from "../protocol";
import { button, describe, element, extension } from "./dom";
import { Transcript } from "./transcript";

const ANSWERS: [Answer, string][] = [
  ["once", "Allow"],
  ["no", "Deny"],
  ["conversation", "Allow in this conversation"],
  ["always", "Always allow here"],
];

const PLACEHOLDER = "Ask, or say what to do";

/** The page follows new text if it was scrolled to within this of its end. */
const END_PIXELS = 40;

let transcript = new Transcript();
let shownQuestion: number | undefined;

const header = Object.assign(element("header", ""), { title: "The conversation's name, for agentctl" });
const scroller = element("main", "", transcript.root);
const question = element("div", "question");
const problem = element("p", "problem");
const input = Object.assign(element("textarea", ""), { rows: 1, ariaLabel: "Message", placeholder: PLACEHOLDER });
const model = button("", "link", () => extension.postMessage({ type: "model" }));
const status = element("span", "status");
const stop = button("Stop", "secondary", () => extension.postMessage({ type: "cancel" }));
const controls = element("div", "controls", model, status, stop, button("Send", "", send));
problem.role = question.role = "alert";
document.body.append(
  header,
  scroller,
  element("footer", "", question, problem, element("div", "composer", input, controls)),
);

function send(): void {
  if (!input.value.trim()) return;
  extension.postMessage({ type: "send", text: input.value });
  input.value = problem.textContent = "";
  scroller.scrollTop = scroller.scrollHeight;
}

function ask({ seq, subject }: Question): Node[] {
  const [action, detail] = describe(subject);
  const buttons = ANSWERS.map(([answer, label]) =>
    button(label, answer === "once" ? "" : "secondary", () =>
      extension.postMessage({ type: "answer", request: seq, answer }),
    ),
  );
  // Without line breaks, so that no part of a command can be pushed out of sight.
  const shown = element("pre", "", detail.replaceAll("\n", "\\n"));
  return [
    element("strong", "", `Allow it to ${action}${detail ? ":" : "?"}`),
    shown,
    element("div", "answers", ...buttons),
  ];
}

function show(state: State): void {
  if (state.question?.seq !== shownQuestion) question.replaceChildren(...(state.question ? ask(state.question) : []));
  shownQuestion = state.question?.seq;
  if (header.textContent !== (state.name ?? "")) header.textContent = state.name ?? "";
  model.textContent = state.model ?? "Default model";
  status.textContent = !state.isConnected
    ? "Disconnected"
    : state.question
      ? "Waiting"
      : state.isRunning
        ? "Working"
        : "";
  stop.hidden = !state.isRunning;
  input.placeholder = state.isRunning ? "Steer the running turn" : PLACEHOLDER;
}

function take(message: ToView): void {
  switch (message.type) {
    case "clear":
      transcript = new Transcript();
      scroller.replaceChildren(transcript.root);
      shownQuestion = undefined;
      question.textContent = problem.textContent = "";
      break;
    case "update":
      for (const event of message.events) transcript.take(event);
      show(message.state);
      break;
    case "compose":
      input.value += (input.value && "\n") + message.text;
      input.focus();
      break;
    case "error":
      problem.textContent = message.text;
  }
}

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
window.onfocus = () => document.activeElement === document.body && input.focus();
window.onmessage = ({ data }) => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < END_PIXELS;
  take(data);
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
};
extension.postMessage({ type: "ready" });
