// The costliest requests of the last hour, as `shardkv slow` lists them.

import { byId, h, show } from "./dom.js";
import { counted, dotted, number } from "./format.js";
import { command, prose } from "./parts.js";

const time = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`);

export function showSlow(requests) {
  show(byId("slow-list"),
    requests.length
      ? h("ul.findings.advice", requests.map(request))
      : h("p.quiet", "None in the last hour."),
    requests.some((each) => each.partial) && h("p.warn", "A node did not answer, so its part is missing."));
}

function request({ kind, table, index, filter, who, seconds, examined, returned, runs, total_seconds, advice, command: line }) {
  return h("li",
    h("div.heading",
      h("p", h("strong", table), ` ${kind}`, index && ` by ${index}`, filter && [" where ", h("code", h("bdi", filter))]),
      h("strong", time(seconds))),
    h("p.quiet", h("bdi", dotted([
      `${counted(examined, "row")} examined, ${number(returned)} returned`,
      runs > 1 && `${number(runs)} runs, ${time(total_seconds)} in all`,
      who && `from ${who}`,
    ]))),
    advice && h("p.quiet", prose(advice)),
    command(line));
}
