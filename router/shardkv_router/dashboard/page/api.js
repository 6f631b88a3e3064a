// Commands of `shardkv_proto.admin`, posted to this router.

const WITHIN_MS = 15_000;

export class SignInNeeded extends Error {}

export const session = {
  role: "admin", // A cluster with no tokens names none, and allows everything.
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
  const response = await fetch("api", {
    method: "POST",
    headers,
    body: JSON.stringify({ type, ...fields }),
    signal: AbortSignal.timeout(WITHIN_MS),
  }).catch(() => {
    throw new Error("the router does not answer");
  });
  if (response.status === 401) throw new SignInNeeded(await response.text());
  if (!response.ok) throw new Error(await response.text());
  session.role = response.headers.get("Shardkv-Role") ?? "admin";
  return response.json();
}
