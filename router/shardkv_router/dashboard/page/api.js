// Commands of `shardkv_proto.admin`, posted to this router.

const WITHIN_MS = 15_000;

/** `status` is that of HTTP, or 0 if there was no answer. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  /** The router or the controller is away, so the same command may work in a moment. */
  get isPassing() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export const session = {
  role: "admin", // A cluster with no tokens names none, and allows everything.
  tables: "", // The patterns that the token is limited to.
  expiresAt: 0, // In milliseconds since 1970, or 0 for never.
  get maySteer() {
    return this.role === "admin" && !this.tables;
  },
  get token() {
    return sessionStorage.getItem("token") ?? "";
  },
  set token(token) {
    sessionStorage.setItem("token", token);
  },
};

export async function send(type, fields = {}) {
  const headers = { "Content-Type": "application/json" };
  if (session.token) headers.Authorization = `Bearer ${session.token}`;
  const silence = () => Promise.reject(new Failure("the router does not answer"));
  const response = await fetch("api", {
    method: "POST",
    headers,
    body: JSON.stringify({ type, ...fields }),
    signal: AbortSignal.timeout(WITHIN_MS),
  }).catch(silence);
  const text = await response.text().catch(silence);
  if (!response.ok) throw new Failure(text, response.status);
  session.role = response.headers.get("Shardkv-Role") ?? "admin";
  session.tables = decodeURIComponent(response.headers.get("Shardkv-Tables") ?? "");
  session.expiresAt = Number(response.headers.get("Shardkv-Expires"));
  return JSON.parse(text);
}
