//! Lists what is below a prefix, page by page, and removes it.

use rusty_s3::S3Action;
use rusty_s3::actions::{DeleteObjectsResponse, ListObjectsV2, ListObjectsV2Response, ObjectIdentifier};
use serde::Deserialize;

use crate::client::{Client, sign};
use crate::failure::Failure;
use crate::upload;

/// The most names in a listing.
const MAX_NAMES: usize = 1 << 20;
/// The most objects that S3 removes in one request.
const MAX_DELETED: usize = 1000;

/// One page of the names that begin with `prefix`. `query` has further parameters.
pub(crate) fn page(
    client: &Client,
    prefix: &str,
    query: &[(&str, &str)],
) -> Result<ListObjectsV2Response, Failure> {
    let list = |bucket: &rusty_s3::Bucket, keys: Option<&_>| {
        let mut action = bucket.list_objects_v2(keys);
        action.with_prefix(prefix);
        query.iter().for_each(|&(name, value)| action.query_mut().insert(name, value));
        sign(action)
    };
    client.send(list, &[], &[])?.parse(ListObjectsV2::parse_response)
}

/// The whole names that begin with `prefix`. Unless it `is_deep`, each ends at the next slash.
pub(crate) fn names(client: &Client, prefix: &str, is_deep: bool) -> Result<Vec<String>, Failure> {
    let (mut names, mut token) = (Vec::new(), None::<String>);
    for _ in 0..MAX_NAMES {
        let query =
            [(!is_deep).then_some(("delimiter", "/")), token.as_deref().map(|it| ("continuation-token", it))];
        let page = page(client, prefix, &Vec::from_iter(query.into_iter().flatten()))?;
        names.extend(page.contents.into_iter().map(|object| object.key));
        names.extend(page.common_prefixes.into_iter().map(|common| common.prefix));
        match page.next_continuation_token {
            None => return Ok(names.into_iter().filter(|name| name.starts_with(prefix)).collect()),
            next if next == token || names.len() > MAX_NAMES => break,
            next => token = next,
        }
    }
    Err(Failure::Unexpected("lists more than a million objects there"))
}

/// Removes the object `key`, and all below it.
pub(crate) fn delete(client: &Client, key: &str) -> Result<(), Failure> {
    let (object, prefix) = (client.location.object(key), client.location.below(key));
    let below = names(client, &prefix, true)?;
    if below.is_empty() {
        return client.send(|bucket, keys| sign(bucket.delete_object(keys, &object)), &[], &[]).map(drop);
    }
    // The user may lack the right to list them. A lifecycle rule can do this too.
    let _ = abort_uploads(client, &prefix);
    below.chunks(MAX_DELETED).try_for_each(|names| {
        let objects = Vec::from_iter(names.iter().cloned().map(ObjectIdentifier::new));
        let mut action = client.bucket().delete_objects(None, objects.iter());
        action.set_quiet(true);
        let (body, md5) = action.body_with_md5();
        let delete =
            |bucket: &rusty_s3::Bucket, keys: Option<&_>| sign(bucket.delete_objects(keys, objects.iter()));
        let outcome = client.send(delete, &[("content-md5", &md5)], body.as_bytes())?;
        let is_done = outcome.parse(DeleteObjectsResponse::parse)?.errors.is_empty();
        is_done.then_some(()).ok_or(Failure::Unexpected("refuses to remove some of its objects"))
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Uploads {
    #[serde(default)]
    upload: Vec<Unfinished>,
    #[serde(default)]
    is_truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Unfinished {
    key: String,
    upload_id: String,
}

/// Removes the pieces that hosts have left below `prefix` when they died.
fn abort_uploads(client: &Client, prefix: &str) -> Result<(), Failure> {
    let list = |bucket: &rusty_s3::Bucket, keys: Option<&_>| {
        let mut action = bucket.get_object(keys, "");
        [("uploads", ""), ("prefix", prefix)]
            .into_iter()
            .for_each(|(name, it)| action.query_mut().insert(name, it));
        sign(action)
    };
    // Each page is gone before the next is asked for.
    for _ in 0..MAX_NAMES / MAX_DELETED {
        let Uploads { upload, is_truncated } =
            client.send(list, &[], &[])?.parse(|it| quick_xml::de::from_str(it))?;
        let mut ours = upload.iter().filter(|it| it.key.starts_with(prefix));
        ours.try_for_each(|it| upload::abort(client, &it.key, &it.upload_id))?;
        if !is_truncated {
            break;
        }
    }
    Ok(())
}
