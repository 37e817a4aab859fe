//! Vectors in pgvector. They are not encrypted, since the server compares them.
//!
//! A search scans the owner's rows, as the embedded one does, so filters and deletes cost no recall.

use super::{Database, LONG, Setback, first};
use crate::clock::Time;
use crate::state::VectorRow;

const PUT: &str = "insert into aegis_vectors values ($1, $2, $3, $4, $5, $6, $7::real[]::vector)
    on conflict (hash, number) do update set namespace = excluded.namespace, owner = excluded.owner,
    terms = excluded.terms, expires = excluded.expires, embedding = excluded.embedding";
const NEAREST: &str = "select hash from aegis_vectors
    where namespace = $1 and owner = $2 and expires > $3 and vector_dims(embedding) = cardinality($4::real[])
        and (terms is null or cardinality($5::integer[]) = 0 or not exists (
            select from unnest($5::integer[], $6::bigint[]) f(field, term)
            group by field having not coalesce(bool_or(term = any(terms)), false)))
    order by embedding <#> (select $4::real[]::vector) limit $7";

impl Database {
    pub(super) async fn put_vectors(&self, rows: Vec<VectorRow>) -> Result<(), Setback> {
        for VectorRow { namespace, hash, number, owner, terms, expires, numbers } in rows {
            self.query(
                PUT,
                &[&hash, &number.cast_signed(), &namespace, &owner, &terms, &expires, &numbers],
            )
            .await?;
        }
        Ok(())
    }

    pub(super) async fn drop_vectors(
        &self,
        hash: &str,
        range: [u64; 2],
        keep: &[u64],
    ) -> Result<(), Setback> {
        const DROP: &str = "delete from aegis_vectors where hash = $1 and number between $2 and $3 and number <> all($4)";
        let ([from, to], keep) =
            (range.map(u64::cast_signed), Vec::from_iter(keep.iter().map(|it| it.cast_signed())));
        self.query(DROP, &[&hash, &from, &to, &keep]).await.map(drop)
    }

    /// `like.expires` is the present.
    pub(super) async fn nearest(
        &self,
        like: VectorRow,
        filter: &[Vec<i64>],
        count: usize,
    ) -> Result<Vec<String>, Setback> {
        // A field that may have no value at all still has to be there to be failed.
        let pairs = (0..).zip(filter).flat_map(|(field, any)| {
            any.iter().copied().map(Some).chain([None]).map(move |it| (field, it))
        });
        let (fields, terms): (Vec<i32>, Vec<Option<i64>>) = pairs.unzip();
        let VectorRow { namespace, owner, expires, numbers, .. } = like;
        let values: super::Values<'_> =
            &[&namespace, &owner, &expires, &numbers, &fields, &terms, &(count as i64)];
        let rows = self.query_for(self.timeout * 5, NEAREST, values).await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    pub(super) async fn purge_vectors(&self, now: Time) -> Result<(), Setback> {
        if first(&self.query("select to_regclass('aegis_vectors') is not null", &[]).await?, 0)? {
            let statement =
                "delete from aegis_vectors where expires <= (select least($1, aegis_now()))";
            self.query_for(LONG, statement, &[&now.micros()]).await?;
        }
        Ok(())
    }
}
